"""`check --shard` and `report` against the verdict of a single process."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from tests.support import traces
from tests.support.program import PROGRAM, judge, make_model, output, record, refusal, run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "m.gguf", "--layers", 5)


def shards_of(trace, count, *options):
    for index in range(1, count + 1):
        target = trace.with_name("shard{shard}.json")
        run("check", trace, "--shard", f"{index}/{count}", "--json", target, *options)
    return [trace.with_name(f"shard{index}.json") for index in range(1, count + 1)]


def without_evidence(verdict):
    """A fault that is known from an earlier layer is confirmed on fewer rows. No shard runs
    the whole model, as the effect on the logits would need."""
    for finding in (*verdict["findings"], verdict["first"] or {}):
        (finding.get("diagnosis") or {}).pop("evidence", None)
    return verdict | {"notes": sorted(verdict["notes"]), "drift": None}


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize(
    ("recorded", "judged"),
    [
        ((), ()),
        (("--inject", "rope-pairing", "--inject", "head-tied"), ()),
        (("--sites", "layer_out", "--inject", "gate-up-swapped"), ()),
        (("--sites", "q_rope,logits"), ()),
        (("--inject", "positions-gap"), ()),
        ((), ("--sites", "ffn_down", "--layers", "1-3")),
        ((), ("--rows", 3)),
    ],
)
def test_merged_shards_give_the_whole_verdict(model, tmp_path, recorded, judged, count):
    trace = record(model, tmp_path / "t.h5", *recorded)
    merged = judge("report", *reversed(shards_of(trace, count, *judged)))
    assert without_evidence(merged) == without_evidence(judge("check", trace, *judged))


def test_an_inherited_nan_is_no_finding_of_a_later_shard(model, tmp_path):
    trace = record(model, tmp_path / "t.h5", "--sites", "layer_out")
    with traces.editing(trace) as (arrays, _):
        for layer in range(1, 5):
            arrays[f"layers/{layer}/layer_out"][7:] = np.nan
    assert [one["layer"] for one in judge("report", *shards_of(trace, 5))["findings"]] == [1]


def test_a_shard_reads_only_its_own_tensors(model, tmp_path):
    dump = tmp_path / "dump"
    output("export", record(model, tmp_path / "t.h5"), "-o", dump)
    for file in (*dump.rglob("layers.3.*.npy"), *dump.rglob("logits.npy")):
        np.save(file, np.full_like(np.load(file), np.nan))
    assert "in shard 1 of 2 alone" in output("check", dump, "--shard", "1/2").splitlines()[0]
    assert judge("check", dump, "--shard", "2/2")["verdict"] == "diverged"


def test_only_a_whole_set_of_shards_is_a_verdict(model, tmp_path):
    trace = record(model, tmp_path / "t.h5", "--inject", "attn-scale@0")
    one, two, three = shards_of(trace, 3)
    assert "missing 1 of 3 shards: 3" in refusal("report", one, two)
    assert "missing 2 of 3 shards: 1, 3" in refusal("report", two)
    assert "given twice" in refusal("report", one, two, two, three)
    record(model, trace)
    run("check", trace, "--shard", "1/3", "--json", one)
    assert "different traces or options" in refusal("report", one, two, three)


def test_shards_that_judge_nothing_do_not_pass(model, tmp_path):
    trace = record(model, tmp_path / "t.h5", "--sites", "embed")
    assert "nothing was judged" in refusal("report", *shards_of(trace, 2))


def test_a_killed_shard_leaves_no_pass(model, tmp_path):
    trace = record(model, tmp_path / "t.h5")
    one, two = shards_of(trace, 2)
    os.mkfifo(tmp_path / "never")
    job = ["check", trace, "--shard", "2/2", "--json", two, "--tokens-file", tmp_path / "never"]
    with subprocess.Popen([PROGRAM, *job]) as process, (tmp_path / "never").open("w"):
        process.kill()
    assert "did not finish" in refusal("report", one, two)


@pytest.mark.parametrize(
    "variables",
    [
        {"PMI_RANK": "1", "PMI_SIZE": "3"},
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "3"},
        {"SLURM_ARRAY_TASK_ID": "6", "SLURM_ARRAY_TASK_MIN": "5", "SLURM_ARRAY_TASK_COUNT": "3"}
        | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
)
def test_auto_takes_its_place_from_the_launcher(actual, tmp_path, variables):
    job = ("check", actual, "--shard", "auto", "--json")
    run(*job, tmp_path / "{shard}.json", env=os.environ | variables)
    shard = json.loads((tmp_path / "2.json").read_text())["shard"]
    assert (shard["index"], shard["count"]) == (2, 3)
    assert "put {shard} in its name" in refusal(*job, tmp_path / "x", env=os.environ | variables)
    assert "needs mpirun" in refusal(*job, tmp_path / "x")


@pytest.mark.skipif(not shutil.which("orted"), reason="needs Open MPI 4")
def test_under_mpirun(model, tmp_path):
    trace = record(model, tmp_path / "t.h5", "--inject", "gate-up-swapped")
    mpirun = "mpirun -n 3 --oversubscribe --allow-run-as-root --mca orte_abort_on_non_zero_status 0"
    job = ["check", trace, "--shard", "auto", "--json", tmp_path / "{shard}.json"]
    subprocess.run([*mpirun.split(), PROGRAM, *job], capture_output=True, check=False)
    merged = judge("report", *tmp_path.glob("?.json"))
    assert without_evidence(merged) == without_evidence(judge("check", trace))
