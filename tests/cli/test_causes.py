import json

import pytest

from scripts import fault_matrix
from tests.support import traces
from tests.support.program import (
    first,
    judge,
    make_model,
    output,
    passes,
    place,
    record,
    refusal,
    run,
)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("fault", fault_matrix.PLANS)
def test_every_fault_is_placed_and_named(tmp_path, fault, precision):
    trial = fault_matrix.Trial(tmp_path, fault_matrix.PLANS[fault][1], fault, precision, 7)
    trial.make_model()
    # Past the first layer this epsilon moves a value by less than bf16 rounds it.
    invisible = (fault, precision) == ("norm-eps", "bf16") and trial.layer > 0
    found = fault_matrix.outcomes(trial, "every site")
    assert found == (["planted"] if invisible else ["planted", "placed", "named"])


def test_the_list_of_faults():
    listed = json.loads(output("faults", "--json", "-"))["faults"]
    names = [fault["id"] for fault in listed]
    assert [name for name in names if name not in fault_matrix.ONLY_NAMED] == [*fault_matrix.PLANS]
    for name in fault_matrix.ONLY_NAMED:
        assert "named but not planted" in refusal("verify", "--inject", name)
    assert all(fault["id"] in output("faults") and fault["advice"] for fault in listed[::8])
    table = output("faults")
    assert all(f" {fault['description']}\n" in table for fault in listed)
    assert "silu, gelu, gelu-tanh, relu" in output("faults", "activation-kind")
    assert "rope-theta" in refusal("faults", "rope-base")


@pytest.mark.parametrize(
    ("planted", "value", "own"),
    [
        ("rope-theta=500000", 500000, 10000),
        ("rope-theta=10010@2:k_rope", 10010, 10000),
        ("norm-eps=1e-6@0", 1e-6, 1e-5),
        ("embed-scale=11.3137", 11.3137, 1),
        ("attn-scale=0.2501@3", 0.2501, 0.25),
        ("rope-position-offset=-4000@1", -4000, None),
        ("cache-overread=216@1", 216, None),
        ("tail-skipped=17@1:ffn_down", 17, None),
        ("tail-skipped=-5@all:logits", -5, None),
        ("weight-wrong-layer=3@1:ffn_up", 3, 1),
        ("activation-kind=relu@2", "relu", "silu"),
        ("activation-kind=gelu-tanh@2", "gelu-tanh", "silu"),
        ("rope-low-precision=f16@1", "f16", None),
        ("precision-lower=q4_0@1", "q4_0", None),
        ("precision-lower=q8_0@1:ffn_down", "q8_0", None),
        ("precision-lower=bf16@1:ffn_act", "bf16", None),
    ],
)
def test_a_parameter_is_fitted(gguf, planted, value, own):
    found = first("verify", gguf, "--inject", planted)
    assert found["cause"] == planted.split("=")[0]
    fitted = found["diagnosis"]["parameter"]
    assert (fitted["value"], fitted["model_value"]) == (value, own)


def test_the_report_says_what_and_where_to_look(gguf):
    lines = run("verify", gguf, "--inject", "rope-pairing", "--inject", "gate-up-swapped@2").stdout
    assert "(halves are rotated where neighbours are meant)" in lines.splitlines()[1]
    assert "shows at   q_rope in layers 0-3; k_rope in layers 0-3" in lines
    assert "Also at layer 2, ffn_act\n  cause      gate-up-swapped" in lines


def test_one_fault_in_every_layer_is_folded(gguf):
    verdict = judge("verify", gguf, "--inject", "attn-scale", "--inject", "head-tied")
    assert [(fault["cause"], len(fault["sites"])) for fault in verdict["faults"]] == [
        ("attn-scale", 8),
        ("head-tied", 1),
    ]


def test_a_fault_within_the_limit_of_every_value_is_found_by_its_cause(gguf):
    found = first("verify", gguf, "--precision", "bf16", "--inject", "norm-eps=2e-4@0")
    assert (place(found), found["cause"], found["pooled"]) == ((0, "attn_norm"), "norm-eps", True)


@pytest.mark.parametrize(
    ("fault", "sites"),
    [
        ("rope-theta", "layer_out"),
        ("residual-normed", "layer_out"),
        ("gate-up-swapped", "attn_residual,ffn_act"),
        ("gqa-mapping", "logits"),
    ],
)
def test_a_cause_is_named_across_missing_sites(gguf, fault, sites):
    found = first("verify", gguf, "--sites", sites, "--inject", fault)
    assert (found["cause"], found["after_site"] is None) == (fault, False)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_silenced_norm_is_not_taken_for_a_huge_epsilon(tmp_path, precision):
    model = make_model(tmp_path / "m.gguf", "--embed-spread", 30, "--layers", 1)
    job = ("--precision", precision, "--sites", "layer_out", "--inject", "fp16-overflow")
    assert first("verify", model, *job)["cause"] == "fp16-overflow"


def test_a_probe_may_cut_through_a_head(tmp_path):
    model = make_model(tmp_path / "m.gguf", "--heads", 2, "--head-dim", 80, "--layers", 1)
    job = ("--tokens", "1,2,3", "--sites", "q_proj", "--inject", "tail-skipped")
    assert first("verify", model, *job)["cause"] == "tail-skipped"


def test_a_first_id_that_may_be_no_bos_is_only_a_candidate(gguf, tmp_path):
    assert first("verify", gguf, "--tokens", "5,6,7,8", "--inject", "bos-missing")["cause"] is None
    bare = make_model(tmp_path / "m.gguf", "--vocab", 99)
    found = first("verify", bare, "--inject", "bos-doubled")
    assert (found["cause"], found["candidates"]) == (None, ["bos-doubled", "token-repeated"])


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_the_sensitivity_is_what_a_site_sees(gguf, tmp_path, precision):
    trace = record(gguf, tmp_path / "t.h5", "--precision", precision)
    site = next(s for s in passes("check", trace)["sites"] if s["site"] == "logits")
    for share, verdict in ((0.1, "pass"), (1.5, "diverged")):
        with traces.editing(record(gguf, trace, "--precision", precision)) as (arrays, _):
            arrays["logits"] *= 1 + share * site["sensitivity"]
        assert judge("check", trace)["verdict"] == verdict


def test_8_bit_inputs_are_reproduced_not_excused(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--precision", "q8")
    assert max(site["sensitivity"] for site in passes("check", trace)["sites"]) < 1e-4
    passes("check", trace, "--sites", "layer_out,logits")
    found = first("check", trace, "--precision", "f32")
    assert (place(found), found["cause"]) == ((0, "q_proj"), "precision-lower")
    found = first("verify", gguf, "--precision", "q8", "--inject", "tail-skipped=1@2:ffn_down")
    assert (place(found), found["cause"]) == ((2, "ffn_down"), "tail-skipped")


def test_a_profile_replaces_what_a_trace_declares(actual):
    numerics = passes("check", actual, "--profile", "tensor-cores")["numerics"]
    assert (numerics["profile"], numerics["precision"]) == ("tensor-cores", "f32")
    assert "llama.cpp" in refusal("check", actual, "--profile", "llama")
