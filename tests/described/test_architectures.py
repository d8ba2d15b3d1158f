"""Some of the architectures that scripts/architecture_survey.py goes through."""

import numpy as np
import pytest

from tests.support.described import described, tiny, tiny_models
from tests.support.families import RECIPES
from tests.support.program import first, listed, make_model, passes, record
from tests.support.transformers_runs import lockstep

from scripts import tiny_faults  # isort: skip

KINDS = (
    "gpt2 mixtral qwen3_moe qwen3_next qwen3_5_text deepseek_v3 deepseek_v4 glm4_moe gpt_oss "
    "gemma4_text mamba2 nemotron_h phi3+longrope llama4_text zamba2+unclamped"
).split()


@pytest.mark.parametrize("kind", KINDS)
def test_passes_and_a_wrong_layer_is_placed(kind, tmp_path):
    subject = tiny(kind, tmp_path)
    # A wrong epsilon may move a large input by less than bf16 rounds it.
    for precision, faults_in in (
        ("f32", tiny_faults.wrong_settings),
        ("bf16", tiny_faults.wrong_weights),
    ):
        model = subject.load(precision)
        verdict = passes("check", subject.record(model), *subject.options)
        assert verdict["numerics"]["precision"] == precision
        assert verdict["coverage"]["rows"] == len(tiny_models.TOKENS)
        assert verdict["coverage"]["reaches_logits"]
        fault = next(tiny_faults.that_matter(model, faults_in(model), kind))
        with fault.planted():
            dump = subject.record(model)
        assert first("check", dump, *subject.options)["layer"] == fault.layer, fault.name


def test_bamba_restarts_positions_in_decode_unless_given_them(tmp_path):
    subject = tiny("bamba", tmp_path)
    model = subject.load()
    passes("check", subject.record(model, positions=True), *subject.options)
    finding = first("check", subject.record(model), *subject.options)
    assert (finding["module"], finding["position"]) == ("model.rotary_emb", tiny_models.STEPS[0])


def test_zamba2_clamps_its_time_step_in_prefill_but_not_in_decode(tmp_path):
    subject = tiny("zamba2", tmp_path)
    finding = first("check", subject.record(subject.load("f32")), *subject.options)
    assert (finding["layer"], finding["site"]) == (0, "mamba.norm.in")
    assert finding["position"] >= tiny_models.STEPS[0]


@pytest.mark.parametrize("family", RECIPES)
def test_a_built_in_family_has_the_same_logits_from_either_graph(family, tmp_path):
    subject = described(make_model(tmp_path / "model", *RECIPES[family]))
    options = "--backend", "reference", "--float64", "--tokens", listed(range(3, 60))
    built_in = lockstep.load(record(subject.folder, tmp_path / "a.h5", *options))
    other = lockstep.load(
        record(subject.folder, tmp_path / "b.h5", *options, "--graph", subject.graph)
    )
    assert any(name.endswith("mlp") for name in other.keys() - built_in.keys())
    np.testing.assert_allclose(other["logits"], built_in["logits"], rtol=0, atol=1e-6)


def test_a_module_that_is_called_again_is_judged_each_time(tmp_path):
    subject = tiny("zamba2+unclamped", tmp_path)
    verdict = passes("check", subject.record(subject.load()), *subject.options)
    shared = [site for site in verdict["sites"] if site["site"].endswith("self_attn.o_proj")]
    assert [(site["layer"], site["status"]) for site in shared] == [(1, "agrees"), (3, "agrees")]


@pytest.mark.parametrize("prompt", [5, 9])
def test_a_module_whose_width_follows_the_length(tmp_path, prompt):
    torch = pytest.importorskip("torch")
    subject = tiny("deepseek_v4", tmp_path)
    model = subject.load("f32")
    with lockstep.record(model, tmp_path / "dump"):
        model.generate(torch.arange(3, 3 + prompt)[None], max_new_tokens=2, do_sample=False)
    assert "scorer" in " ".join(passes("check", tmp_path / "dump", *subject.options)["notes"])
