"""Faults on no list, made by editing layer 1 of a trace whose steps have 37, 1, 1 and 1 rows."""

import numpy as np
import pytest

from tests.support import traces
from tests.support.program import first, judge, make_model, place, record

CHANGES = {}


def change(site, cause, words):
    def register(edit):
        CHANGES[edit.__name__] = (edit, site, cause, words)

    return register


@change("attn_norm", "wrong-constant", "value 0.9, the model says 1")
def scaled(values, _):
    values *= 0.9


@change("ffn_act", "wrong-function", "sigmoid in place of silu")
def gated_by_sigmoid(values, site):
    values[:] = site("ffn_up") / (1 + np.exp(-site("ffn_gate")))


@change("k_rope", "op-skipped", "only in head 1")
def one_head_not_turned(values, site):
    values[:, 1] = site("k_proj")[:, 1]


@change("ffn_up", "wrong-weight", "the matrix of layers.1.ffn_gate")
def matrix_of_the_gate(values, site):
    values[:] = site("ffn_gate")


@change("layer_out", "wrong-input", "layers.0.layer_out in place of layers.1.attn_residual")
def added_to_the_old_stream(values, site):
    values[:] = site("layer_out", 0) + site("ffn_down")


@change("ffn_up", "wrong-input", "of the step before; only in decode steps")
def one_step_late(values, _):
    values[37:] = values[36:39].copy()


@change("k_rope", "permuted", "columns in reverse; only in prefill steps")
def reversed_in_prefill(values, _):
    values[:37] = values[:37, ..., ::-1]


@change("attn_context", "not-written", "is 0; only in head 1")
def head_zeroed(values, _):
    values[:, 1] = 0


@change("attn_context", "not-written", "layers.1.attn_context is 0)")
def attention_zeroed(values, _):
    values[:] = 0


@change("ffn_down", "not-written", "it is still layers.0.ffn_down")
def left_from_the_layer_before(values, site):
    values[:] = site("ffn_down", 0)


@change("attn_context", "wrong-keys", "nothing from positions 1-3")
def decode_sees_one_key(values, site):
    values[37:] = site("v_proj")[0].repeat(2, axis=0)


def spoilt(model, folder, precision, site, edit):
    trace = record(model, folder / "t.h5", "--precision", precision)
    with traces.editing(trace) as (arrays, _):
        edit(arrays[f"layers/1/{site}"], lambda name, layer=1: arrays[f"layers/{layer}/{name}"])
    return trace


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_single_change_is_found(gguf, tmp_path, name, precision):
    edit, site, cause, words = CHANGES[name]
    found = first("check", spoilt(gguf, tmp_path, precision, site, edit))
    assert (place(found), found["cause"]) == ((1, site), cause)
    assert words in found["diagnosis"]["summary"]


def test_wrong_keys_come_with_the_keys_that_were_read(gguf, tmp_path):
    trace = spoilt(gguf, tmp_path, "f32", "attn_context", CHANGES["decode_sees_one_key"][0])
    rows = {row["position"]: row for row in first("check", trace)["diagnosis"]["keys"]}
    spans = lambda runs: [(run["first"], run["last"]) for run in runs]  # noqa: E731
    assert (spans(rows[38]["meant"]), spans(rows[38]["read"])) == ([(0, 38)], [(0, 0)])
    assert rows[36]["read"] == rows[36]["meant"]


def nan_in_decode(values, _):
    values[37:, ..., 8:12] = np.nan


def jittered(values, _):
    values *= np.random.default_rng(1).normal(1, 0.05, values.shape)


def two_changes(values, _):
    values[:] = 0.8 * values[..., ::-1]


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("site", "edit", "pattern"),
    [
        ("ffn_up", nan_in_decode, {"values": "nan", "phase": "decode", "columns": [[8, 11]]}),
        ("ffn_act", jittered, {"factor": None, "values": None, "phase": None}),
        ("attn_context", jittered, {"factor": None}),
        ("ffn_down", two_changes, {"positions": [[0, 39]]}),
    ],
)
def test_what_is_no_single_change_gets_a_pattern_and_no_name(
    gguf, tmp_path, precision, site, edit, pattern
):
    found = first("check", spoilt(gguf, tmp_path, precision, site, edit), "--layers", 1)
    assert (place(found), found["cause"]) == ((1, site), None)
    assert {key: found["pattern"][key] for key in pattern} == pattern


def test_a_change_that_fits_only_the_rows_that_chose_it_is_not_named(gguf, tmp_path):
    def own_factor_in_each_row(values, _):
        values[[5, 9]] *= np.array([[0.5], [0.8]])

    found = first("check", spoilt(gguf, tmp_path, "f32", "ffn_up", own_factor_in_each_row))
    assert (place(found), found["cause"]) == ((1, "ffn_up"), None)


def test_a_value_that_the_evidence_does_not_bound_is_not_offered(gguf, tmp_path):
    def only_the_first_pair_turns(values, site):
        values[..., 2:] = site("q_proj")[..., 2:]

    found = first("check", spoilt(gguf, tmp_path, "bf16", "q_rope", only_the_first_pair_turns))
    assert (place(found), found["cause"]) == ((1, "q_rope"), "op-skipped")


def test_an_epsilon_too_small_to_matter_is_given_as_none(tmp_path):
    model = make_model(tmp_path / "m.gguf", "--norm-eps", 1e-3)
    found = first("verify", model, "--precision", "bf16", "--inject", "norm-eps=1e-11@0")
    assert (found["cause"], found["diagnosis"]["parameter"]["value"]) == ("norm-eps", 0)


def test_the_explanation_does_not_depend_on_the_threads(gguf, tmp_path):
    trace = spoilt(gguf, tmp_path, "bf16", "k_rope", CHANGES["one_head_not_turned"][0])
    one, three = (judge("check", trace, "--threads", count)["findings"] for count in (1, 3))
    assert one == three
