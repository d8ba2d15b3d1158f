"""Engines that quantise inputs, a cache or the weights while they run."""

import pytest

from tests.support.program import first, judge, passes, place, refusal
from tests.support.quantised import (
    Checkpoint,
    dynamic_fp8,
    dynamic_int8,
    rewrite,
    round_inputs,
    to_fp8,
)
from tests.support.transformers_runs import DTYPES, TOKENS, load, lockstep, torch, transformers

INNER = "attn_norm q_proj k_proj v_proj q_rope k_rope attn_scores attn_probs attn_context o_proj"
INNER += " attn_residual ffn_norm ffn_gate ffn_up ffn_act ffn_down"


def sensitivity(verdict, site="ffn_up"):
    return next(one["sensitivity"] for one in verdict["sites"] if place(one) == (1, site))


def with_wrong_rope(model):
    model.model.rotary_emb.inv_freq **= 1.25  # a base of 100,000
    return model


@pytest.mark.parametrize(
    ("scheme", "rounded"),
    [
        ("int8:token", dynamic_int8(0)),
        ("int8:tensor", dynamic_int8(None)),
        ("int8:16", dynamic_int8(16)),
        ("fp8:token", dynamic_fp8(0)),
        ("fp8:tensor", dynamic_fp8(None)),
        ("fp8:64", dynamic_fp8(64)),
        ("fp8:scale=0.005", lambda x: to_fp8(x, 0.005)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_rounded_inputs_are_reproduced(source, run, scheme, rounded):
    model = round_inputs(load(source), rounded)
    dump, options = run(model), ("--activations", scheme)
    assert sensitivity(passes("check", dump, *options)) < 1e-3
    assert place(first("check", dump)) == (0, "q_proj")
    passes("check", run(model, INNER.split()), *options)
    model.model.layers[1].mlp.up_proj.weight.data *= 1.003
    assert place(first("check", run(model), *options)) == (1, "ffn_up")


@pytest.mark.parametrize(
    ("kind", "rounded"),
    [
        ("fp8-tensor", dynamic_fp8(0)),
        ("fp8-tensor", dynamic_fp8(None)),
        ("fp8-static", lambda x: to_fp8(x, 0.011)),
        ("fp8-block", dynamic_fp8(32)),
        ("fp8-channel", dynamic_fp8(0)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_checkpoint_says_how_inputs_may_be_rounded(
    source, tmp_path, run, kind, rounded, precision
):
    checkpoint = Checkpoint(source, tmp_path / "model", kind)
    model, options = checkpoint.engine(DTYPES[precision]), ("--model", checkpoint.folder)
    dump = run(round_inputs(model, rounded))
    assert sensitivity(passes("check", dump, *options)) < {"f32": 1e-3, "bf16": 0.04}[precision]
    assert place(first("check", dump, *options, "--activations", "none")) == (0, "q_proj")
    passes("check", run(model, INNER.split()), *options)


def test_another_static_scale_fails(source, tmp_path, run):
    checkpoint = Checkpoint(source, tmp_path / "model", "fp8-static")
    dump = run(round_inputs(checkpoint.engine(), lambda x: to_fp8(x, 1)))
    assert place(first("check", dump, "--model", checkpoint.folder)) == (0, "q_proj")


def test_an_unstated_scheme_is_named_with_its_options(source, run):
    model = round_inputs(load(source), dynamic_int8(None))
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data = dynamic_int8(0)(weight.data)
    dump = run(model)
    finding = first("check", dump)
    assert (place(finding), finding["cause"]) == ((0, "q_proj"), "quantised")
    assert "--weights int8:channel --activations int8:tensor." in str(finding)
    verdict = passes("check", dump, "--weights", "int8", "--activations", "int8:tensor")
    assert verdict["numerics"]["weights"] == "int8:channel"


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("skip", [(), INNER.split()], ids=["sites", "layers"])
def test_groups_of_weights_and_inputs_as_in_runq(source, run, precision, skip):
    """llama2.c's runq.c, which quantises the embedding too."""
    model = round_inputs(load(source, DTYPES[precision]), dynamic_int8(64))
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = dynamic_int8(64)(weight.data.float()).to(weight.dtype)
    options = ("--weights", "int8:64", "--activations", "int8:64")
    assert passes("check", run(model, skip), *options)["numerics"]["weights"] == "int8:64"
    finding = first("check", run(with_wrong_rope(model), skip), *options)
    assert (finding["layer"], finding["cause"]) == (0, "rope-theta")


def test_an_unknown_grid_counts_as_noise_and_the_report_gives_the_cost(source, run):
    model = load(source)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            step = weight.data.abs().amax(1, keepdim=True) / 121
            weight.data = (weight.data / step).round() * step
    verdict = passes("check", run(model), "--weights", "int8")
    assert verdict["numerics"]["weights"] == "int8:channel:noise"
    assert 0.01 < sensitivity(verdict) < 0.05
    assert any("a product must be off by" in note for note in verdict["notes"])
    assert first("check", run(with_wrong_rope(model)), "--weights", "int8")["cause"] == "rope-theta"


def test_a_fault_in_the_first_layer_does_not_hide_the_grid(source, run):
    model = load(source)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data = dynamic_int8(0)(weight.data)
    model.model.layers[0].mlp.up_proj.weight.data *= 1.005
    assert place(first("check", run(model), "--weights", "int8")) == (0, "ffn_up")


def test_inputs_of_an_unknown_grid_get_advice(source, run):
    dump = run(round_inputs(load(source), lambda x: dynamic_int8(0)(x + 0.003) - 0.003))
    verdict = judge("check", dump, "--activations", "int8")
    assert "--activations int8:token:noise" in verdict["warnings"][0]
    passes("check", dump, "--activations", "int8:noise")


def with_cache(model, tmp_path, name, rounded):
    class Cache(transformers.DynamicCache):
        def update(self, keys, values, *rest, **named):
            return super().update(rounded(keys, 0), rounded(values, 1), *rest, **named)

    cache = Cache()
    with torch.no_grad(), lockstep.record(model, tmp_path / name):
        for part in torch.tensor([TOKENS[:24]]).split([13, 10, 1], 1):
            model(part, past_key_values=cache)
    return tmp_path / name


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(("kv", "dtype"), [("fp8", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2")])
def test_an_fp8_cache(source, tmp_path, kv, dtype, precision):
    model = load(source, DTYPES[precision])
    dump = with_cache(model, tmp_path, "a", lambda x, _: x.to(getattr(torch, dtype)).to(x.dtype))
    passes("check", dump, "--kv", kv)
    assert f"--kv {kv};" in judge("check", dump)["warnings"][0]
    assert (
        first("check", with_cache(model, tmp_path, "b", lambda x, _: x), "--kv", kv)["layer"] == 0
    )
    assert "have no fp8" in refusal("verify", source, "--kv", kv)


def test_a_cache_takes_the_checkpoints_scales(source, tmp_path):
    checkpoint, scales = Checkpoint(source, tmp_path / "plain", "fp8-tensor"), (0.013, 0.021)

    def add_scales(tensors):
        for layer in range(2):
            for letter, scale in zip("kv", scales, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{letter}_scale"] = torch.tensor(scale)

    model, options = (
        checkpoint.engine(),
        ("--model", rewrite(checkpoint.folder, tmp_path / "model", add_scales)),
    )
    dump = with_cache(model, tmp_path, "right", lambda x, which: to_fp8(x, scales[which]))
    passes("check", dump, *options)
    passes("check", dump, *options, "--kv", "fp8")
    passes("check", with_cache(model, tmp_path, "exact", lambda x, _: x), *options)
    wrong = with_cache(model, tmp_path, "wrong", lambda x, which: to_fp8(x, scales[1 - which]))
    assert place(first("check", wrong, *options)) == (0, "attn_scores")


def test_a_cache_by_any_scheme(source, tmp_path):
    dump = with_cache(load(source), tmp_path, "dump", lambda x, _: dynamic_int8(32)(x))
    assert (
        sensitivity(passes("check", dump, "--numerics", "kv_scheme=int8:32"), "attn_context") < 1e-3
    )


def test_a_trace_cannot_declare_a_scheme_against_a_stated_precision(source, run):
    dump = run(round_inputs(load(source), dynamic_int8(0)))
    meta = dump / "meta.json"
    meta.write_text(meta.read_text().replace('"attention"', '"activations": "int8", "attention"'))
    assert passes("check", dump)["numerics"]["declared"] == ["activations=int8"]
    assert place(first("check", dump, "--precision", "f32")) == (0, "q_proj")


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("int9", "'int9' is not supported"),
        ("int8:0", "empty"),
        ("fp8:row", "'row' is none of"),
        ("", "type"),
    ],
)
def test_a_bad_scheme_is_refused(gguf, actual, scheme, message):
    assert message in refusal("check", actual, "--model", gguf, "--weights", scheme)
