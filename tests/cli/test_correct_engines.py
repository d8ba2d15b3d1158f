"""Correct engines pass, or are told the option that describes them."""

import json

import numpy as np
import pytest

from tests.support import traces
from tests.support.dumps import dump, engine
from tests.support.manifests import one_block
from tests.support.program import first, judge, listed, make_model, output, passes, record, refusal


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("sites", ["attn_context", "o_proj", "layer_out"])
@pytest.mark.parametrize("tokens", [[7] * 200, [7, 9] * 100], ids=["one", "two"])
def test_repeated_tokens_across_missing_sites(gguf, precision, sites, tokens):
    job = ("--tokens", listed(tokens), "--precision", precision, "--layers", "0-1")
    passes("verify", gguf, *job, "--sites", sites)


def test_a_repeated_token_against_a_golden(tmp_path):
    model = make_model(tmp_path / "m.gguf", "--layers", 2)
    job = ("--tokens", listed([7] * 200), "--sites", "attn_context,layer_out,logits")
    output("golden", model, *job, "-o", tmp_path / "golden.h5")
    for precision in ("f32", "f16", "bf16"):
        actual = record(model, tmp_path / "actual.h5", *job, "--precision", precision)
        passes("diff", tmp_path / "golden.h5", actual, "--no-replay")


def test_flush_to_zero_can_be_stated(tmp_path):
    def flush(path, values):
        np.save(f"{path}.npy", np.where(abs(values) < 2**-14, 0, values))

    model = make_model(tmp_path / "m.gguf", "--layers", 1, "--qk-spread", 4)
    trace = record(model, tmp_path / "t.h5", "--precision", "f16", "--tokens", "5,6,7,8,9,10")
    folder = dump(trace, tmp_path / "dump", lambda name: name.endswith(("rope", "probs")), flush)
    command = ("check", folder, "--model", model, "--precision", "f16")
    assert "agrees with --numerics flush_to_zero" in judge(*command)["warnings"][0]
    passes(*command, "--numerics", "flush_to_zero")
    copy = f'cp -r {folder}/. "$LOCKSTEP_DUMP"'
    case = {"run": copy, "precisions": "f16", "allow": "missing-sites"}
    assert judge("gate", one_block(tmp_path, model, **case))["verdict"] == "diverged"
    passes("gate", one_block(tmp_path, model, **case, extra="numerics = { flush_to_zero = true }"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("flush", "known: activations, attention"),
        ("split_k=many", "split_k"),
        ("split_k=9999", "at most 1024"),
        ("attention=lazy", "eager or fused"),
        ("cold_keys=f64", "f64"),
    ],
)
def test_bad_numerics(actual, setting, message):
    assert message in refusal("check", actual, "--numerics", setting)


def test_stated_numerics_override_the_traces(actual):
    assert (
        passes("check", actual, "--numerics", "attention=eager")["numerics"]["attention"] == "eager"
    )


@pytest.mark.parametrize("sites", ["", "q_rope,k_rope,logits"])
def test_the_other_qk_order_is_not_called_a_fault(gguf, folder, tmp_path, sites):
    """The engine runs the GGUF file, whose order is interleaved, and the model is the folder."""
    command = f"export LOCKSTEP_MODEL={gguf}; {engine('--sites', sites)}"
    verdict = judge("verify", folder, "--run", command)
    assert verdict["verdict"] == "diverged"
    assert "agrees with --qk-order interleaved" in verdict["warnings"][0]
    assert {finding["cause"] for finding in verdict["findings"]} == {None}
    passes("verify", folder, "--run", command, "--qk-order", "interleaved")
    extra = "qk_order = 'interleaved'\nallow = 'missing-sites'"
    passes("gate", one_block(tmp_path, folder, run=command, extra=extra))


def test_a_real_pairing_fault_is_offered_no_option(gguf):
    verdict = judge("verify", gguf, "--inject", "rope-pairing", "--sites", "q_rope,k_rope")
    assert (verdict["first"]["cause"], verdict["warnings"]) == ("rope-pairing", [])


def test_an_undeclared_cache_is_suggested(gguf, tmp_path):
    folder = dump(record(gguf, tmp_path / "t.h5", "--kv", "q8_0"), tmp_path / "dump")
    assert "agrees with --kv q8_0" in judge("check", folder, "--model", gguf)["warnings"][0]


def test_a_gain_is_reported_only_if_it_matters(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--tokens", listed(range(200)), "--layers", 0)
    with traces.editing(trace) as (arrays, _):
        arrays["layers/0/ffn_norm"] = arrays["layers/0/ffn_norm"] * np.float32(1 + 2**-22)
    passes("check", trace, "--layers", 0, "--sites", "attn_residual,ffn_norm")
    with traces.editing(trace) as (arrays, _):
        arrays["layers/0/ffn_norm"] *= 1.0001
    assert first("check", trace, "--layers", 0)["site"] == "ffn_norm"


def test_a_shard_of_allowed_skips_passes_if_another_has_work(gguf, tmp_path):
    def shards(models):
        lines = [f"models.here = '{gguf}'\nmodels.gone = 'gone.gguf'\nmodels.lost = 'lost.gguf'"]
        lines += ["inputs.i = { tokens = [5, 6] }", f"[[cases]]\nmodels = {models}\ninputs = 'i'"]
        lines += ["backends = 'avx'\nprecisions = 'f32'\ncaches = 'f32'\nallow = 'skipped'"]
        (tmp_path / "gate.toml").write_text("\n".join(lines))
        files = [tmp_path / f"{shard}.json" for shard in (1, 2)]
        for shard, file in enumerate(files, 1):
            verdict = judge("gate", tmp_path / "gate.toml", "--shard", f"{shard}/2")
            file.write_text(json.dumps(verdict))
            yield verdict["verdict"]
        yield judge("report", *files)["verdict"]

    assert list(shards(["here", "gone"])) == ["pass"] * 3
    assert list(shards(["lost", "gone"])) == ["error"] * 3
