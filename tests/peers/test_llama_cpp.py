import numpy as np
import pytest

pytest.importorskip("gguf")
pytest.importorskip("torch")

from tests.support import llama_cpp, traces  # noqa: E402
from tests.support.families import RECIPES, YARN  # noqa: E402
from tests.support.gguf_files import rewrite  # noqa: E402
from tests.support.program import judge, make_model, passes, record, refusal  # noqa: E402

PROMPT = "the quick brown fox jumps over the lazy dog and then runs on into the woods"


@pytest.mark.parametrize("name", RECIPES)
def test_logits_match(tmp_path, name):
    recipe = list(RECIPES[name])
    if "--window" in recipe:  # llama.cpp applies a window only to Gemma
        recipe[recipe.index("--window") + 1] = 0
    model = make_model(tmp_path / "m.gguf", *recipe)
    tokens, theirs = llama_cpp.last_logits(model, PROMPT, tmp_path)
    assert len(tokens) > 32
    ours = traces.read(
        record(model, tmp_path / "t.h5", "--prompt", PROMPT, "--backend", "reference")
    )
    assert list(ours["tokens"]) == tokens
    # Its GELU is a table of f16 values.
    limit = 3e-3 if name.startswith("gemma") else 2e-5
    assert np.abs(ours["logits"][-1] - theirs).max() < limit * np.abs(theirs).max()


def assert_same_logits(model, their_model, limit, tmp_path):
    _, theirs = llama_cpp.last_logits(their_model, PROMPT, tmp_path)
    ours = traces.read(record(model, tmp_path / "t.h5", "--prompt", PROMPT))["logits"][-1]
    assert np.abs(ours - theirs).max() < limit * np.abs(theirs).max()


def test_gemma2_keeps_its_caps_without_their_keys(tmp_path):
    source = make_model(tmp_path / "source.gguf", "--family", "gemma2")
    # Large enough for the caps to bite.
    tensors = {"output_norm.weight": np.full(128, 20, np.float32)}
    absent = dict.fromkeys(["gemma2.attn_logit_softcapping", "gemma2.final_logit_softcapping"])
    model = rewrite(source, tmp_path / "m.gguf", absent, tensors)
    assert_same_logits(model, model, 3e-3, tmp_path)


def test_yarn_attn_factor_is_passed_over(tmp_path):
    source = make_model(tmp_path / "source.gguf", *YARN)
    model = rewrite(source, tmp_path / "m.gguf", {"llama.rope.scaling.yarn_attn_factor": 0.8782})
    assert_same_logits(model, model, 2e-5, tmp_path)


def test_a_split_file_is_the_same_model(gguf, expected, tmp_path):
    llama_cpp.tool("llama-gguf-split", "--split-max-tensors", 15, gguf, tmp_path / "m")
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3
    for part in parts[:2]:
        trace = record(part, tmp_path / "t.h5", "--backend", "reference")
        passes("diff", expected, trace, "--exact")
    parts[2].unlink()
    assert f"{parts[2].name}: no such file" in refusal("verify", parts[0])


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K_M", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "IQ4_NL"]
)
def test_its_quantised_copy_is_a_sound_conversion(tmp_path, kind):
    source = make_model(tmp_path / "m.gguf", "--layers", 2, "--hidden", 256, "--ffn", 512)
    llama_cpp.tool("llama-quantize", source, tmp_path / "q.gguf", kind)
    passes("verify", tmp_path / "q.gguf")
    assert judge("diff-models", source, tmp_path / "q.gguf")["findings"] == []


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "Q6_K"])
def test_quantised_smollm2(smollm2, smollm2_quantised, tmp_path, kind):
    model = smollm2_quantised(kind)
    assert passes("verify", model, "--prompt", PROMPT)["coverage"]["judged"] == 513
    verdict = judge("diff-models", smollm2, model)
    assert verdict["findings"] == []
    assert verdict["coverage"] == {"tensors": 273, "vocabulary": True, "trusted": []}
    # llama.cpp rounds the inputs of each product to 8 bits, so the logits agree only roughly.
    tokens, theirs = llama_cpp.last_logits(model, PROMPT, tmp_path)
    ours = traces.read(record(model, tmp_path / "t.h5", "--prompt", PROMPT, "--sites", "logits"))
    assert list(ours["tokens"]) == tokens
    assert np.corrcoef(ours["logits"][-1], theirs)[0, 1] > 0.99
