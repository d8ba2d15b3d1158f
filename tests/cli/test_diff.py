import pytest

from tests.support import traces
from tests.support.program import first, judge, make_model, passes, place, record, refusal, run

METHODS = [("--exact",), ("--rtol", 1e-3, "--atol", 1e-4), ()]


def forget_model(*paths):
    for path in paths:
        with traces.editing(path) as (_, root):
            root["model"] = "/moved/away.gguf"


def test_judges_by_the_first_method_available(gguf, actual, tmp_path):
    expected = record(gguf, tmp_path / "e.h5", "--backend", "reference")
    assert first("diff", expected, actual, "--exact")["method"] == "exact"
    assert passes("diff", actual, actual, "--exact")["method"] == "exact"
    assert passes("diff", expected, actual, "--atol", 1e-3)["method"] == "tolerance"
    assert passes("diff", expected, actual)["method"] == "replay"
    forget_model(expected, actual)
    assert passes("diff", expected, actual)["method"] == "drift"
    assert "the weakest test" in run("diff", expected, actual).stdout
    assert passes("diff", expected, actual, "--model", gguf)["method"] == "replay"


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
def test_the_drift_limit_passes_rounding_and_places_a_fault(gguf, tmp_path, precision):
    expected = record(gguf, tmp_path / "e.h5", "--backend", "reference")
    clean = record(gguf, tmp_path / "c.h5", "--precision", precision)
    faulty = record(gguf, tmp_path / "f.h5", "--precision", precision, "--inject", "gqa-mapping@1")
    forget_model(expected, clean, faulty)
    passes("diff", expected, clean)
    found = first("diff", expected, faulty)
    assert (place(found), found["heads"]) == ((1, "attn_scores"), [1, 2, 3, 4, 5, 6])


def test_the_tolerance_is_relative_to_the_expected_value(tmp_path):
    rows = traces.one_step([1])
    expected = traces.write(tmp_path / "e.h5", {**rows, "logits": [[-4.0, 0.0]]})
    actual = traces.write(tmp_path / "a.h5", {**rows, "logits": [[-8.0, 0.0]]})
    passes("diff", expected, actual, "--rtol", 0.5, "--atol", 2)
    assert first("diff", expected, actual, "--rtol", 0.5)["ratio"] == 2


@pytest.mark.parametrize("method", METHODS[1:])
def test_lines_up_other_steps_and_the_other_qk_order(expected, folder, tmp_path, method):
    other = record(folder, tmp_path / "t.h5", "--steps", "1,7")
    assert passes("diff", expected, other, *method)["coverage"]["judged"] == 71
    passes("diff", other, expected, *method)


def test_an_expected_trace_that_fails_is_an_error(expected, gguf, tmp_path):
    faulty = record(gguf, tmp_path / "f.h5", "--inject", "attn-scale@1")
    assert place(first("diff", expected, faulty)) == (1, "attn_scores")
    assert "itself fails" in refusal("diff", faulty, expected)


@pytest.mark.parametrize("method", METHODS[1:])
def test_other_tokens_come_after_a_divergence_before_them(gguf, tmp_path, method):
    expected = record(gguf, tmp_path / "e.h5", "--tokens", "1,2,3,4,5,6")
    other = (gguf, tmp_path / "a.h5", "--tokens", "1,2,3,9,5")
    found = first("diff", expected, record(*other), *method)
    assert (found["site"], found["position"]) == ("tokens", 3)
    found = first("diff", expected, record(*other, "--inject", "gate-up-swapped@3"), *method)
    assert place(found) == (3, "ffn_act")
    found = first("diff", expected, record(gguf, tmp_path / "a.h5", "--tokens", "2,3"), *method)
    assert (found["site"], found["position"]) == ("tokens", 0)


@pytest.mark.parametrize("method", METHODS[1:])
def test_what_is_missing_needs_an_excuse(gguf, tmp_path, method):
    expected = record(gguf, tmp_path / "e.h5", "--tokens", "1,2,3,4")
    few = record(gguf, tmp_path / "a.h5", "--tokens", "1,2,3,4", "--sites", "q_rope,logits")
    assert "lacks the site 'embed'" in refusal("diff", expected, few, *method)
    passes("diff", expected, few, *method, "--sites", "q_rope")
    assert (
        "embed" in passes("diff", expected, few, *method, "--allow-partial")["coverage"]["missing"]
    )
    short = record(gguf, tmp_path / "a.h5", "--tokens", "1,2,3")
    assert "lacks 1 of the 4 rows" in refusal("diff", expected, short, *method)
    passes("diff", expected, short, *method, "--allow-partial")


def test_scores_and_last_row_logits_are_always_excused(expected, actual):
    with traces.editing(actual) as (arrays, _):
        del arrays["layers/0/attn_scores"], arrays["layers/1/attn_probs"]
        arrays["logits"], arrays["rows/logits"] = arrays["logits"][[39]], [39]
    assert passes("diff", expected, actual)["drift"]["logits"]["rows"] == 1


def test_traces_of_different_models_are_an_error(expected, tmp_path):
    deeper = make_model(tmp_path / "deeper.gguf", "--layers", 5)
    trace = record(deeper, tmp_path / "t.h5")
    assert "another architecture (layers 4 against 5)" in refusal("diff", expected, trace)
    assert "another architecture" in refusal("check", expected, "--model", deeper)
    reseeded = make_model(tmp_path / "reseeded.gguf", "--seed", 1)
    assert "other weights" in refusal("diff", expected, record(reseeded, trace), "--exact")
    assert "other weights" in refusal("check", expected, "--model", reseeded)
    assert "other weights" in refusal("diff", expected, expected, "--model", reseeded)


def test_a_quantised_copy_is_judged_only_by_explicit_limits(expected, tmp_path):
    trace = record(make_model(tmp_path / "q.gguf", "--type", "q8_0"), tmp_path / "t.h5")
    job = ("diff", expected, trace, "--allow-different-weights")
    verdict = judge(*job)
    assert verdict["verdict"] == "error"
    assert [0 < layer["relative"] < 0.1 for layer in verdict["drift"]["layers"]] == [True] * 4
    passes(*job, "--sites", "logits", "--atol", 0.5)
    first(*job, "--sites", "logits", "--atol", 1e-4)
