"""However a trace is spoilt, no way of judging may pass it."""

import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from tests.support import traces
from tests.support.program import PROGRAM, judge, make_model, output, passes, record, refusal

TOKENS = ("--tokens", "5,6,7,8,9,10")
SITE = "layers/0/ffn_down"
METHODS = {
    "check": lambda clean, actual: ("check", actual, "--model", clean / "m.gguf", *TOKENS),
    "replay": lambda clean, actual: ("diff", clean / "expected.h5", actual),
    "exact": lambda clean, actual: ("diff", clean / "expected.h5", actual, "--exact"),
    "tolerance": lambda clean, actual: ("diff", clean / "expected.h5", actual, "--rtol", 0.1),
    "drift": lambda clean, actual: ("diff", clean / "expected.h5", actual, "--no-replay"),
    "golden": lambda clean, actual: ("diff", clean / "golden.h5", actual, "--no-replay"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    model = make_model(folder / "m.gguf", "--layers", 1)
    record(model, folder / "expected.h5", *TOKENS)
    output("golden", model, *TOKENS, "-o", folder / "golden.h5")
    return folder


def edited(change):
    def spoil(path):
        with traces.editing(path) as (arrays, _):
            change(arrays)

    return spoil


def with_one(value):
    return edited(lambda arrays: arrays[SITE].__setitem__((-1, -1), value))


def with_each_site(change):
    def apply(arrays):
        for name in set(arrays) - set(traces.ROW_COLUMNS):
            arrays[name] = change(arrays[name])
            if arrays[name] is None:
                del arrays[name]

    return edited(apply)


def rerecorded(tokens, *recipe):
    def spoil(path):
        record(make_model(path.with_suffix(".gguf"), "--layers", 1, *recipe), path, *tokens)

    return spoil


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(traces.read(path)[SITE].tobytes())] ^= 1
    path.write_bytes(data)


SPOILERS = {
    "nan": with_one(np.nan),
    "infinity": with_one(np.inf),
    "minus infinity": with_one(-np.inf),
    "zeros": with_each_site(np.zeros_like),
    "flipped signs": with_each_site(np.negative),
    "one flipped site": edited(lambda arrays: arrays.update({SITE: -arrays[SITE]})),
    "no sites": with_each_site(lambda values: None),
    "no rows": edited(lambda arrays: arrays.update({k: v[:0] for k, v in arrays.items()})),
    "a row short": edited(lambda arrays: arrays.update({k: v[:-1] for k, v in arrays.items()})),
    "too narrow": edited(lambda arrays: arrays.update({SITE: arrays[SITE][:, :-1]})),
    "too wide": edited(lambda arrays: arrays.update({SITE: np.tile(arrays[SITE], 2)})),
    "transposed": edited(lambda arrays: arrays.update({SITE: arrays[SITE].T})),
    "other tokens": rerecorded(("--tokens", "5,6,7,8,9,11")),
    "other weights": rerecorded(TOKENS, "--seed", 1),
    "another architecture": rerecorded(TOKENS, "--rope-theta", 500),
    "a flipped bit": flip_a_bit,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
}


@pytest.mark.parametrize("method", METHODS)
def test_the_clean_trace_passes_unless_nothing_is_chosen(clean, method):
    command = METHODS[method](clean, clean / "expected.h5")
    passes(*command)
    for nothing in (("--sites", "q_norm"), ("--layers", 1)):
        assert judge(*command, *nothing)["verdict"] == "error"


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_spoilt_trace_never_passes(clean, tmp_path, spoiler):
    actual = shutil.copy(clean / "expected.h5", tmp_path / "actual.h5")
    SPOILERS[spoiler](actual)
    for method, command in METHODS.items():
        assert judge(*command(clean, actual))["verdict"] != "pass", method


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_expected_value_that_is_not_finite_agrees_with_nothing(clean, tmp_path, value):
    spoilt = shutil.copy(clean / "expected.h5", tmp_path / "spoilt.h5")
    with_one(value)(spoilt)
    for actual in (spoilt, clean / "expected.h5"):
        for flags in ((), ("--exact",), ("--rtol", 1e30), ("--atol", 1e30), ("--no-replay",)):
            assert judge("diff", spoilt, actual, *flags)["verdict"] != "pass", flags


def test_traces_with_no_site_in_common(clean, tmp_path):
    one = record(clean / "m.gguf", tmp_path / "one.h5", *TOKENS, "--sites", "embed")
    other = record(clean / "m.gguf", tmp_path / "other.h5", *TOKENS, "--sites", "logits")
    for flags in (("--exact",), ("--atol", 1), ("--no-replay",)):
        assert "nothing was judged" in refusal("diff", one, other, "--allow-partial", *flags)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_writer_that_is_stopped_leaves_the_golden_and_nothing_that_passes(clean, tmp_path, how):
    golden = shutil.copy(clean / "golden.h5", tmp_path / "golden.h5")
    command = [PROGRAM, "golden", clean / "m.gguf", *TOKENS, "-n", "4000", "-o", golden]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        while process.poll() is None and not any(
            path.stat().st_size > 10_000 for path in tmp_path.rglob("incomplete")
        ):
            time.sleep(0.01)
        process.send_signal(how)
    assert process.returncode == (-how if how == signal.SIGKILL else 2)
    assert golden.read_bytes() == (clean / "golden.h5").read_bytes()
    remains = list(tmp_path.rglob("incomplete"))
    assert bool(remains) == (how == signal.SIGKILL)
    for path in remains:
        refusal("check", path, "--model", clean / "m.gguf")


def test_a_full_disk_leaves_the_golden(clean, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    golden = shutil.copy(clean / "golden.h5", tmp_path / "golden.h5")
    refusal("golden", clean / "m.gguf", "-o", golden, preexec_fn=limit_file_size)
    assert golden.read_bytes() == (clean / "golden.h5").read_bytes()
    assert os.listdir(tmp_path) == [golden.name]
