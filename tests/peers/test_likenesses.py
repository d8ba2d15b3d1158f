"""Faults in transformers that resemble a listed one, and must not be given its name."""

import pytest

from tests.support.families import RECIPES
from tests.support.program import judge, make_model, place
from tests.support.transformers_runs import DTYPES, TOKENS, load, run_recorded, torch, transformers


def findings_of(model, tmp_path, *options):
    dump = run_recorded(model, TOKENS, tmp_path, [len(TOKENS) - 3, 1, 1, 1])
    return [(place(one), one["cause"]) for one in judge("check", dump, *options)["findings"]]


def test_a_nan_that_reaches_earlier_rows_is_no_second_fault(tmp_path):
    def spoil(_module, _inputs, result):
        result[:, 9:10, 3] = torch.nan

    model = load(make_model(tmp_path / "model"), DTYPES["f32"], "sdpa")
    model.model.layers[1].mlp.down_proj.register_forward_hook(spoil)
    assert findings_of(model, tmp_path) == [((1, "ffn_down"), None)]
    assert findings_of(model, tmp_path, "--sites", "layer_out") == [((1, "layer_out"), None)]


def test_decode_that_sees_one_key_is_no_offset_mask(tmp_path, monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def frozen(q, k, v, **named):
        keys = 1 if q.shape[2] == 1 else None
        return sdpa(q, k[:, :, :keys], v[:, :, :keys], **named)

    model = load(make_model(tmp_path / "model"), DTYPES["bf16"], "sdpa")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", frozen)
    assert findings_of(model, tmp_path) == [((n, "attn_context"), "wrong-keys") for n in range(4)]


def test_a_soft_cap_that_overflows_is_no_unstable_softmax(tmp_path, monkeypatch):
    def by_exp(x):
        return ((2 * x).exp() - 1) / ((2 * x).exp() + 1)

    folder = make_model(tmp_path / "model", *RECIPES["gemma2"], "--qk-spread", 4)
    model = load(folder, torch.float16)
    model.config.final_logit_softcapping = None
    monkeypatch.setattr(transformers.models.gemma2.modeling_gemma2.torch, "tanh", by_exp)
    found = findings_of(model, tmp_path, "--sites", "layer_out")
    assert found == [((0, "layer_out"), "fp16-overflow")]


@pytest.mark.parametrize("seed", range(3))
def test_truncating_to_bf16_is_no_wrong_epsilon(tmp_path, seed):
    def truncate(_module, _inputs, result):
        return (result.view(torch.int32) & -(1 << 16)).view(torch.float32)

    model = load(make_model(tmp_path / "model", "--seed", seed), DTYPES["f32"])
    for module in model.model.layers.modules():
        if not list(module.children()):
            module.register_forward_hook(truncate)
    for sites in ("layer_out", "attn_residual,layer_out"):
        found = findings_of(model, tmp_path, "--precision", "bf16", "--sites", sites)
        assert {cause for _, cause in found} <= {None}
