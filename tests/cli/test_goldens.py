import shutil
import time

import h5py
import numpy as np
import pytest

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


@pytest.fixture(scope="module")
def golden(gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "golden.h5"
    output("golden", gguf, "-o", path)
    return path


def alone(golden, trace):
    return "diff", golden, trace, "--no-replay"


def test_the_same_command_writes_the_same_bytes(tmp_path):
    files = []
    for threads in (1, 3):
        model = make_model(tmp_path / f"{threads}.gguf", "--layers", 2)
        files.append(tmp_path / f"{threads}.h5")
        output("golden", model, "-o", files[-1], "--compress", "--threads", threads)
        time.sleep(1 - time.time() % 1)  # HDF5 keeps times in seconds
    assert files[0].read_bytes() == files[1].read_bytes()


def test_it_holds_the_reference_and_its_provenance(golden, expected):
    root = traces.attributes(golden)
    assert root["weights_id"] == traces.attributes(expected)["weights_id"]
    assert root["writer"] == output("--version").strip() and "model" not in root
    assert traces.read(golden)["drift/logits"].shape == (40, len(root["drift_classes"].split(",")))
    passes("diff", expected, golden, "--exact")


def test_diff_needs_no_model(golden, gguf, tmp_path):
    copy = shutil.copy(gguf, tmp_path / "m.gguf")
    trace = record(copy, tmp_path / "t.h5", "--steps", 7)
    assert passes("diff", golden, trace)["method"] == "replay"
    (tmp_path / "m.gguf").unlink()
    verdict = passes("diff", golden, trace)
    assert (verdict["method"], verdict["coverage"]["judged"]) == ("golden", 71)


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16", "q8"])
@pytest.mark.parametrize("cache", ["f32", "f16", "bf16", "q8_0", "q4_0", "mixed"])
def test_correct_engines_pass(golden, folder, tmp_path, precision, cache):
    mixed = (
        "--tokens-file",
        tmp_path / "ids.npy",
        "--kv-threshold",
        8,
        "--kv-window",
        4,
        "--kv-group",
        4,
    )
    np.save(tmp_path / "ids.npy", traces.read(golden)["tokens"])
    job = (
        "--precision",
        precision,
        "--kv",
        cache,
        "--steps",
        8,
        *(mixed if cache == "mixed" else ()),
    )
    passes(*alone(golden, record(folder, tmp_path / "t.h5", *job)))


@pytest.mark.parametrize(
    ("precision", "fault", "where"),
    [
        ("f32", "attn-scale=0.251@2", (2, "attn_scores")),
        ("f32", "precision-lower@1", (1, "attn_scores")),
        ("bf16", "gate-up-swapped@3", (3, "ffn_act")),
    ],
)
def test_a_fault_is_placed(golden, gguf, tmp_path, precision, fault, where):
    trace = record(gguf, tmp_path / "t.h5", "--precision", precision, "--inject", fault)
    assert place(first(*alone(golden, trace))) == where


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -1])
def test_a_spoilt_head_never_passes(golden, actual, value):
    with traces.editing(actual) as (arrays, _):
        arrays["layers/1/attn_context"][5, 3] *= value
    found = first(*alone(golden, actual))
    assert (place(found), found["heads"], found["position"]) == ((1, "attn_context"), [3], 5)


def test_an_engine_is_held_to_the_precision_that_is_stated(golden, gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--precision", "f16")
    assert place(first(*alone(golden, trace), "--precision", "f32")) == (None, "embed")


def test_a_site_whose_limit_would_pass_zeros_is_not_judged(golden, gguf, tmp_path):
    verdict = passes(*alone(golden, record(gguf, tmp_path / "t.h5", "--kv", "q4_0")))
    assert "logits" in verdict["coverage"]["unjudged"]
    assert not verdict["coverage"]["reaches_logits"]


def test_filters_and_compression(golden, gguf, actual, tmp_path):
    small = tmp_path / "small.h5"
    options = ("--sites", "layer_out,logits", "--layers", "1,3", "--last-logits", "--compress")
    output("golden", gguf, "-o", small, *options)
    assert small.stat().st_size < 60_000 < golden.stat().st_size / 20
    assert list(traces.read(small)["rows/logits"]) == [39]
    assert passes(*alone(small, actual))["coverage"]["judged"] == 3


def test_damaged_limits_are_refused(golden, actual, tmp_path):
    damaged = shutil.copy(golden, tmp_path / "damaged.h5")
    with h5py.File(damaged, "r+") as file:
        file["drift/logits"][0, 0] = 1e9
    assert "checksum" in refusal(*alone(damaged, actual))
    with h5py.File(damaged, "r+") as file:
        del file["drift/logits"]
    assert "'drift/logits' is missing" in refusal(*alone(damaged, actual))


@pytest.mark.parametrize(
    "job",
    [
        (),
        ("--kv", "mixed", "--sites", "k_rope,v_proj,q_rope,attn_context"),
        ("--inject", "sampled-wrong-row"),
    ],
)
def test_export_goes_both_ways_and_loses_nothing(gguf, tmp_path, job):
    before = record(gguf, tmp_path / "before.h5", *job)
    output("export", before, "-o", tmp_path / "dump")
    output("export", tmp_path / "dump", "-o", tmp_path / "after.h5", "--compress")
    np.testing.assert_equal(traces.read(tmp_path / "after.h5"), traces.read(before))
    assert traces.attributes(tmp_path / "after.h5") == traces.attributes(before)
    assert judge("check", tmp_path / "dump")["first"] == judge("check", before)["first"]
    assert "exists already" in refusal("export", before, "-o", tmp_path / "dump")


def test_export_keeps_rewinds_and_lone_rows(actual, tmp_path):
    with traces.editing(actual) as (arrays, _):
        arrays["positions"][28:] -= 8
        arrays["events/rewinds"] = np.array([[1, 0, 20]])
        arrays["rows/logits"], arrays["logits"] = np.array([3, 39]), arrays["logits"][[3, 39]]
        for name in [name for name in arrays if name.endswith(("scores", "probs"))]:
            del arrays[name]
    output("export", actual, "-o", tmp_path / "dump")
    output("export", tmp_path / "dump", "-o", tmp_path / "after.h5")
    np.testing.assert_equal(traces.read(tmp_path / "after.h5"), traces.read(actual))


def test_exporting_a_golden(golden, actual, tmp_path):
    assert (
        "does not keep a golden's limits" in run("export", golden, "-o", tmp_path / "dump").stderr
    )
    output("export", golden, "-o", tmp_path / "packed.h5", "--compress")
    assert passes(*alone(tmp_path / "packed.h5", actual))["method"] == "golden"
