import json

import pytest

from tests.support import tiny_engine
from tests.support.manifests import one_block
from tests.support.program import judge, make_model, output, passes, refusal, run

SMALL = [*range(1, 10), 15, 16, 17]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "m", "--layers", 1)


def broken(tmp_path, condition):
    """The example engine, whose products lose a term under the condition."""
    good = "dot(x, matrix + i * inputs, inputs)"
    assert good in tiny_engine.SOURCE
    source = tiny_engine.SOURCE.replace(good, f"{good[:-1]} - ({condition}))")
    return tiny_engine.build(tmp_path / "engine", source)


def test_without_a_model_it_sweeps_odd_shapes():
    sweep = passes("sweep", "--max-tokens", 20)["sweep"]
    assert (sweep["sizes"], len(sweep["models"]), sweep["failures"]) == (SMALL, 6, [])


def test_shapes_that_the_options_do_not_suit_are_named():
    verdict = passes("sweep", "--max-tokens", 3, "--kv", "q8_0")
    assert len(verdict["sweep"]["models"]) == 4
    assert sum("not swept" in note for note in verdict["notes"]) == 2


def test_the_engine_is_asked_for_every_size_and_length(model, tmp_path):
    command = f"echo $LOCKSTEP_STEPS >> {tmp_path}/log; {broken(tmp_path, '0')}"
    sizes = passes("sweep", model, "--max-tokens", 40, "--run", command)["sweep"]["sizes"]
    assert sizes == [*SMALL, 31, 32, 33]
    jobs = [json.loads(f"[{line}]") for line in (tmp_path / "log").read_text().split()]
    assert {job[0] for job in jobs} >= set(sizes)
    decoded_at = {sum(job[: i + 1]) for job in jobs for i, rows in enumerate(job) if rows == 1}
    assert decoded_at >= set(sizes)
    assert max(map(sum, jobs)) <= 40


def test_the_window_is_crossed_or_that_is_said(tmp_path):
    recipe = ("--family", "gemma2", "--layers", 1, "--hidden", 16, "--heads", 2, "--kv-heads", 1)
    model = make_model(tmp_path / "m.gguf", *recipe, "--window", 600, "--context", 1024)
    assert passes("sweep", model)["sweep"]["sizes"][-6:] == [511, 512, 513, 599, 600, 601]
    assert "window of 600 was not crossed" in output("sweep", model, "--max-tokens", 4)


@pytest.mark.parametrize(
    ("condition", "rows", "shrunk"),
    [("rows == 17", {17}, [17]), ("row >= 24", {31, 32, 33}, [25]), ("cached == 32", {1}, [32, 1])],
)
def test_it_says_which_sizes_fail_and_shrinks_the_first(model, tmp_path, condition, rows, shrunk):
    command = ("sweep", model, "--max-tokens", 40, "--run", broken(tmp_path, condition))
    verdict = judge(*command)
    assert (verdict["verdict"], verdict["first"]["site"]) == ("diverged", "q_proj")
    assert {failure["rows"] for failure in verdict["sweep"]["failures"]} == rows
    assert verdict["bisect"]["steps"] == shrunk
    (tmp_path / "verdict.json").write_text(json.dumps(verdict))
    assert judge("report", tmp_path / "verdict.json")["sweep"] == verdict["sweep"]
    assert f"in steps of {min(rows)}" in run("report", tmp_path / "verdict.json").stdout


def test_a_crash_names_its_steps(model, tmp_path):
    program = broken(tmp_path, "rows == 7 ? (exit(3), 0) : 0")
    assert "in steps of 7" in refusal("sweep", model, "--max-tokens", 9, "--run", program)


def test_as_the_input_of_a_gate(model, tmp_path):
    program = broken(tmp_path, "rows == 17")

    def gate(extra=""):
        feed = "sweep = true, max_tokens = 20"
        return one_block(
            tmp_path, model, feed=feed, run=program, extra=extra, backends=["avx", "mine"]
        )

    cases = [case["result"] for case in judge("gate", gate())["gate"]["cases"]]
    assert [case["verdict"] for case in cases] == ["pass", "diverged"]
    assert cases[0]["sweep"]["sizes"] == SMALL
    assert "no golden" in refusal("gate", gate("golden = 'g.h5'"))
