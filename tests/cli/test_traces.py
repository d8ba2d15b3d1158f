import json
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.support import traces
from tests.support.program import PROGRAM, ids, make_model, output, passes, record, refusal, run

RELEASED = Path(__file__).parents[2] / "goldens" / "format-1.h5"


def test_layout(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--tokens", "5,6,7,8", "-n", 2, "--steps", "3,2,1")
    arrays, root = traces.read(trace), traces.attributes(trace)
    assert list(arrays["tokens"]) == ids("generate", gguf, "--tokens", "5,6,7,8", "-n", 2, "--ids")
    assert list(arrays["positions"]) == [0, 1, 2, 3, 4, 5]
    assert list(arrays["steps"]) == [0, 0, 0, 1, 1, 2]
    assert list(arrays["sequences"]) == [0] * 6
    shapes = {
        "embed": (6, 128),
        "layers/3/q_rope": (6, 8, 16),
        "layers/3/v_proj": (6, 4, 16),
        "layers/0/attn_probs": (6, 8, 6),
        "layers/0/ffn_act": (6, 352),
        "logits": (6, 512),
    }
    assert {name: arrays[name].shape for name in shapes} == shapes
    assert arrays["logits"].dtype == np.float32
    assert not np.triu(arrays["layers/0/attn_probs"][:, 0], 1).any()
    assert (root["format_version"], root["qk_order"], root["backend"]) == (1, "interleaved", "avx")
    assert json.loads(root["config"])["kv_heads"] == 4


def test_checksums_are_plain_xxh3(actual):
    xxhash = pytest.importorskip("xxhash")
    with h5py.File(actual) as file:
        for name, values in traces.read(actual).items():
            assert file[name].attrs["xxh3_64"] == xxhash.xxh3_64_hexdigest(values.tobytes())


def test_the_hdf5_tools_read_it(gguf, actual, tmp_path):
    if not shutil.which("h5diff"):
        pytest.skip("needs h5diff")
    assert (
        subprocess.run(
            ["h5diff", actual, record(gguf, tmp_path / "again.h5")], check=False
        ).returncode
        == 0
    )


def test_float64_keeps_the_references_digits(gguf, expected, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--backend", "reference", "--float64")
    wide, narrow = traces.read(trace)["logits"], traces.read(expected)["logits"]
    assert (wide.astype(np.float32) == narrow).all() and (wide != narrow).any()
    passes("check", trace)


def test_recording_less_changes_no_bit(gguf, actual, tmp_path):
    few = traces.read(
        record(gguf, tmp_path / "t.h5", "--sites", "logits,k_rope", "--layers", "0,2")
    )
    assert set(few) == {*traces.ROW_COLUMNS, "logits", "layers/0/k_rope", "layers/2/k_rope"}
    assert few["logits"].tobytes() == traces.read(actual)["logits"].tobytes()


def test_a_trace_of_format_1_still_opens_and_matches_its_model(tmp_path):
    sizes = (
        "--layers",
        1,
        "--hidden",
        16,
        "--ffn",
        24,
        "--heads",
        2,
        "--kv-heads",
        1,
        "--vocab",
        32,
    )
    model = make_model(tmp_path / "m.gguf", *sizes)
    assert passes("check", RELEASED, "--model", model)["coverage"]["judged"] == 20


def test_a_flipped_bit_is_an_error(actual):
    with h5py.File(actual) as file:
        offset = file["layers/1/ffn_up"].id.get_offset()
    damaged = bytearray(actual.read_bytes())
    damaged[offset + 400] ^= 1
    actual.write_bytes(damaged)
    assert "'layers/1/ffn_up' is damaged" in refusal("check", actual)


@pytest.mark.parametrize(("shift", "growth"), [(1 << 40, 0), (0, -32), (0, 1 << 40)])
def test_values_that_are_said_to_lie_elsewhere(actual, tmp_path, shift, growth):
    # By default h5py writes a format in which no checksum covers this.
    path = traces.write(tmp_path / "t.h5", traces.read(actual))
    with h5py.File(path) as file:
        offset, size = file["tokens"].id.get_offset(), file["tokens"].nbytes
    right, wrong = (struct.pack("<QQ", offset + n * shift, size + n * growth) for n in (0, 1))
    path.write_bytes(path.read_bytes().replace(right, wrong))
    # A newer HDF5 notices some of this itself, and has its own words for it.
    assert re.search("'tokens'( is damaged|: .*corruption)", refusal("show", path))


@pytest.mark.parametrize(("libver", "block"), [("earliest", 0), ("earliest", 1024), ("v110", 512)])
def test_texts_as_h5py_stores_them(actual, tmp_path, libver, block):
    with h5py.File(tmp_path / "t.h5", "w", libver=libver, userblock_size=block) as file:
        # Too long for one collection of the heap, and then removed, so that the rest moves.
        file.attrs.update({"first": "x" * 10_000, "second": "y" * 9, "backend": "other"})
        file.attrs.update(traces.attributes(actual) | {"backend": "très vite", "injected": ""})
        file.attrs["precision"] = np.bytes_("bf16")
        del file.attrs["second"]
        file.update(traces.read(actual))
    verdict = passes("check", tmp_path / "t.h5")
    assert "très vite" in verdict["run"]["candidate"]
    assert verdict["numerics"]["precision"] == "bf16"


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("layers/0/q_rop", np.zeros((40, 128)), "did you mean 'q_rope'"),
        ("layers/9/q_rope", np.zeros((40, 128)), "this model does not have"),
        ("layers/0/q_rope", np.zeros((40, 16, 8)), "16 x 8 where 8 x 16"),
        ("logits", np.zeros((39, 512)), "39 rows where 40"),
        ("logits", np.zeros((40, 511)), "511 where 512"),
        ("rows/logits", np.arange(40)[::-1], "rising order"),
        ("tokens", np.full(40, 512), "outside the vocabulary"),
        ("positions", np.arange(39), "has 39 rows"),
        ("logits", h5py.ExternalLink("other.h5", "/logits"), "is a link"),
    ],
)
def test_a_malformed_trace_is_an_error(actual, name, values, message):
    with traces.editing(actual) as (arrays, _):
        arrays[name] = values
    assert message in refusal("check", actual)


def test_files_that_are_not_whole_traces(actual, gguf, tmp_path):
    assert "no such file" in refusal("check", tmp_path / "absent.h5")
    assert "not an HDF5 file" in refusal("check", gguf)
    assert "format version 2" in refusal(
        "check", traces.write(tmp_path / "new.h5", {}, format_version=2)
    )
    actual.write_bytes(actual.read_bytes()[:100_000])
    assert "truncated" in refusal("check", actual)


def compressed_copy(trace, compression, libver=None):
    target = trace.with_name("copy.h5")
    with h5py.File(target, "w", libver=libver) as file:
        file.attrs.update(traces.attributes(trace))
        for name, values in traces.read(trace).items():
            file.create_dataset(name, data=values, compression=compression)
    return target


def test_a_compression_that_needs_a_plug_in_is_named(actual):
    passes("diff", actual, compressed_copy(actual, "gzip", "v108"), "--exact")
    without_plug_ins = os.environ | {"HDF5_PLUGIN_PRELOAD": "::"}
    message = refusal("check", compressed_copy(actual, "lzf"), env=without_plug_ins)
    assert "compressed with 'lzf'" in message


def test_a_newer_layout_is_named(actual):
    copy = compressed_copy(actual, "gzip", "latest")
    if run("check", copy).returncode == 0:
        pytest.skip("needs an h5py with a newer HDF5 than the program's")
    assert "newer format than HDF5 1." in refusal("check", copy)


def test_a_failed_write_leaves_the_old_trace(gguf, actual):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    before = actual.read_bytes()
    assert "File too large" in refusal("trace", gguf, "-o", actual, preexec_fn=limit_file_size)
    assert actual.read_bytes() == before
    assert os.listdir(actual.parent) == [actual.name]


def test_an_interrupted_run_leaves_the_old_trace(gguf, actual):
    before = actual.read_bytes()
    command = [PROGRAM, "trace", gguf, "-o", actual, "--backend", "reference", "-n", "8000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while len(os.listdir(actual.parent)) == 1 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert b"interrupted" in process.communicate()[1]
    assert actual.read_bytes() == before
    assert os.listdir(actual.parent) == [actual.name]


def test_show(actual):
    arrays = traces.read(actual)
    listing = {
        line.split()[0]: line.split() for line in output("show", actual).splitlines() if line
    }
    assert listing["layers/3/q_rope"][1:6] == ["40", "x", "8", "x", "16"]
    assert float(listing["logits"][4]) == pytest.approx(arrays["logits"].min(), rel=1e-3)
    shown = output(
        "show", actual, "layers/3/q_rope", "--rows", 30, "--heads", 5, "--columns", "2-4"
    )
    values = [float(text) for text in shown.splitlines()[-1].split()[3:]]
    assert values == pytest.approx(arrays["layers/3/q_rope"][30, 5, 2:5], rel=1e-6)
    assert output("show", actual, "tokens").splitlines()[1].split()[1] == str(arrays["tokens"][0])
    assert "does not hold" in refusal("show", actual, "layers/0/q_norm")
