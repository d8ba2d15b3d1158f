import numpy as np
import pytest

from tests.support import traces
from tests.support.program import first, judge, listed, output, passes, place, record, refusal

LAYER_SITES = [
    "attn_norm", "q_proj", "k_proj", "v_proj", "q_rope", "k_rope", "attn_scores", "attn_probs",
    "attn_context", "o_proj", "attn_residual", "ffn_norm", "ffn_gate", "ffn_up", "ffn_act",
    "ffn_down", "layer_out",
]  # fmt: skip
PATHS = ["embed", *(f"layers/2/{site}" for site in LAYER_SITES), "final_norm", "logits"]


def keep_only(trace, wanted):
    with traces.editing(trace) as (arrays, _):
        for name in list(arrays):
            if name not in traces.ROW_COLUMNS and not wanted(name):
                del arrays[name]


def test_passes_both_backends_against_either_form_of_the_model(expected, actual, gguf, folder):
    for trace in (expected, actual):
        for model in (gguf, folder):
            passes("check", trace, "--model", model)
    passes("check", actual)


@pytest.mark.parametrize("path", PATHS)
def test_finds_one_value_that_is_slightly_wrong(actual, path):
    with traces.editing(actual) as (arrays, _):
        row = arrays[path][30]
        worst = np.unravel_index(np.abs(row).argmax(), row.shape)
        row[worst] *= 1.0002
    found = first("check", actual)
    assert found["site"] == path.split("/")[-1]
    assert found["layer"] == (2 if "/" in path else None)
    assert (found["position"], found["step"], found["column"]) == (30, 1, worst[-1])
    assert found["heads"] == list(worst[:-1])
    assert found["actual"] == row[worst]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_blamed_once(actual, value):
    with traces.editing(actual) as (arrays, _):
        arrays["layers/1/ffn_up"][7, 3] = value
    findings = judge("check", actual)["findings"]
    assert [(place(found), found["ratio"]) for found in findings] == [((1, "ffn_up"), 1e300)]


def test_nan_from_outside_the_chosen_layers_still_fails(actual):
    with traces.editing(actual) as (arrays, _):
        arrays["layers/1/layer_out"][:] = np.nan
    assert place(first("check", actual, "--layers", 2)) == (2, "attn_norm")


def test_a_trace_of_zeros_fails_at_the_embedding(actual):
    with traces.editing(actual) as (arrays, _):
        for name in set(arrays) - set(traces.ROW_COLUMNS):
            arrays[name][:] = 0
    assert first("check", actual)["site"] == "embed"


def test_masked_scores_are_free_but_masked_probabilities_are_not(actual):
    with traces.editing(actual) as (arrays, _):
        arrays["layers/0/attn_scores"][3, :, 4:] = -np.inf
    passes("check", actual)
    with traces.editing(actual) as (arrays, _):
        arrays["layers/0/attn_probs"][3, 5, 4] = 1e-20
    assert place(first("check", actual)) == (0, "attn_probs")


def test_accepts_flat_heads_padded_logits_and_only_some_rows(actual):
    with traces.editing(actual) as (arrays, _):
        arrays["layers/0/q_rope"] = arrays["layers/0/q_rope"].reshape(40, -1)
        arrays["logits"] = np.pad(arrays["logits"], ((0, 0), (0, 8)), constant_values=np.nan)
        for name, rows in (("final_norm", [39]), ("logits", [27, 39])):
            arrays[name], arrays[f"rows/{name}"] = arrays[name][rows], rows
    verdict = passes("check", actual)
    assert verdict["coverage"]["reaches_logits"]
    assert any("past the vocabulary" in note for note in verdict["notes"])
    with traces.editing(actual) as (arrays, _):
        arrays["logits"][0, 9] += 0.01
    assert first("check", actual)["position"] == 27


def test_says_what_a_partial_trace_leaves_out(actual):
    keep_only(actual, lambda name: name.endswith("layer_out"))
    coverage = passes("check", actual)["coverage"]
    assert (coverage["judged"], coverage["reaches_logits"]) == (4, False)
    assert "layers/1/q_rope" in coverage["missing"]
    assert "the logits were not judged" in output("check", actual, "--verbose").splitlines()[1]


def test_judging_nothing_is_an_error(actual):
    assert "nothing was judged" in refusal("check", actual, "--sites", "q_norm")
    keep_only(actual, lambda name: False)
    assert "nothing was judged" in refusal("check", actual)


def test_numerics_come_from_flags_then_the_trace_then_the_values(gguf, tmp_path):
    for precision in ("f32", "f16", "bf16"):
        trace = record(gguf, tmp_path / "t.h5", "--precision", precision)
        numerics = passes("check", trace)["numerics"]
        assert (numerics["precision"], numerics["source"]) == (precision, "trace")
        with traces.editing(trace) as (_, root):
            del root["precision"]
        numerics = passes("check", trace)["numerics"]
        assert (numerics["precision"], numerics["source"]) == (precision, "inferred")
    verdict = judge("check", trace, "--precision", "f32")
    assert (verdict["first"]["site"], verdict["numerics"]["source"]) == ("embed", "flags")


def test_warns_of_a_gain_that_hides_below_the_limit(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--precision", "bf16")
    with traces.editing(trace) as (arrays, _):
        arrays["logits"] *= 1.01
    verdict = judge("check", trace)
    assert verdict["verdict"] == "pass"
    assert verdict["warnings"] == ["logits is within the noise but 1% too large on average"]


@pytest.mark.parametrize("factor", [0.98, 1.016, 1.02])
def test_a_gain_that_no_rounding_explains_fails(gguf, tmp_path, factor):
    trace = record(gguf, tmp_path / "t.h5", "--precision", "bf16")
    with traces.editing(trace) as (arrays, _):
        arrays["layers/1/v_proj"][:, 1] *= factor
    finding = judge("check", trace)["first"]
    assert (finding["layer"], finding["site"], finding["heads"]) == (1, "v_proj", [1])
    assert finding["pooled"]


def test_a_site_drowned_in_noise_is_reported_as_unjudged(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--precision", "bf16", "--inject", "attn-scale=300@0")
    assert "layers/0/attn_probs" in judge("check", trace)["coverage"]["unjudged"]


def test_the_qk_order_is_never_fitted(actual, gguf):
    assert place(first("check", actual, "--qk-order", "halves")) == (0, "q_proj")


def test_compares_the_ids_with_the_input(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--tokens", "1,5,6,7", "-n", 2)
    passes("check", trace, "--tokens", "1,5,6,7")
    found = first("check", trace, "--tokens", "1,5,9,7")
    assert (found["site"], found["position"], found["expected"], found["actual"]) == (
        "tokens",
        2,
        9,
        6,
    )
    longer = listed([*traces.read(trace)["tokens"], 3])
    assert "lacks the last 1" in refusal("check", trace, "--tokens", longer)


def test_a_skipped_position_is_a_divergence(actual):
    with traces.editing(actual) as (arrays, _):
        arrays["positions"][28:] += 1
    found = first("check", actual)
    assert (found["site"], found["expected"], found["actual"]) == ("positions", 28, 29)


def test_follows_a_second_sequence_and_a_rewind(gguf, tmp_path):
    runs = [
        traces.read(record(gguf, tmp_path / "t.h5", "--tokens", tokens, "--steps", 4))
        for tokens in ("1,2,3,4", "9,8,7,6", "1,2,5,6")
    ]
    arrays = {
        name: np.concatenate([runs[0][name], runs[1][name], runs[2][name][2:]]) for name in runs[0]
    }
    arrays["sequences"][4:8] = 1
    arrays["steps"][8:] = 1
    trace = traces.write(tmp_path / "joined.h5", arrays)
    assert first("check", trace, "--model", gguf)["site"] == "positions"
    traces.write(trace, {**arrays, "events/rewinds": [[1, 0, 2]]})
    passes("check", trace, "--model", gguf)
