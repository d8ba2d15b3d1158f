"""`coverage.sees` is held to errors that are planted in transformers."""

import pytest

from tests.support.described import tiny
from tests.support.program import judge, passes, refusal
from tests.support.transformers_runs import DTYPES, TOKENS, load, run_recorded

SITES = {"every site": "all", "layer outputs": "embed,layer_out", "the logits": "logits"}


def scaled(module, factor):
    return module.register_forward_hook(lambda _, __, result: result * factor)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("sites", SITES)
def test_twice_what_it_sees_fails_in_every_sublayer(folder, tmp_path, precision, sites):
    model = load(folder, DTYPES[precision])

    def verdict():
        return judge("check", run_recorded(model, TOKENS[:24], tmp_path), "--sites", SITES[sites])

    sees = verdict()["coverage"]["sees"]
    at_a_quarter = []
    for layer in model.model.layers:
        for module in (layer.self_attn.o_proj, layer.mlp.down_proj):
            with scaled(module, 1 + 2 * sees):
                assert verdict()["verdict"] == "diverged"
            with scaled(module, 1 + sees / 4):
                at_a_quarter.append(verdict()["verdict"])
    assert "pass" in at_a_quarter


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral", "mamba2", "cohere"])
def test_fewer_sites_see_less_in_a_described_model(kind, tmp_path):
    subject = tiny(kind, tmp_path)
    dump = subject.record(subject.load("f32"))
    every, outputs, logits = (
        passes("check", dump, *subject.options, "--sites", sites)["coverage"]["sees"]
        for sites in SITES.values()
    )
    assert 0 < every < outputs < logits < 0.01


def faint_run(folder, tmp_path, is_faint):
    model = load(folder, DTYPES["bf16"])
    for name, weight in model.named_parameters():
        if is_faint(name):
            weight.data /= 1024
    model.save_pretrained(tmp_path / "faint")
    return run_recorded(load(tmp_path / "faint", DTYPES["bf16"]), TOKENS[:24], tmp_path)


def test_limits_that_would_miss_every_sublayer_give_no_pass(folder, tmp_path):
    dump = faint_run(folder, tmp_path, lambda name: "o_proj" in name or "down_proj" in name)
    assert passes("check", dump)["coverage"]["trusted"] == []
    assert "could be missing" in refusal("check", dump, "--sites", "logits")


def test_a_sublayer_too_faint_to_show_is_trusted(folder, tmp_path):
    dump = faint_run(folder, tmp_path, lambda name: "2.mlp.down_proj" in name)
    assert passes("check", dump)["coverage"]["trusted"] == []
    assert passes("check", dump, "--sites", "layer_out,logits")["coverage"]["trusted"] == [
        "an attention or FFN whose loss would not show, in layer 2"
    ]
