import ctypes
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import tiny_engine, traces
from tests.support.dumps import dump, engine, save_npy
from tests.support.program import first, ids, judge, output, passes, place, record, refusal

ROOT = Path(__file__).parents[2]


def save_version_3(path, values):
    with open(f"{path}.npy", "wb") as file:
        np.lib.format.write_array(file, values, version=(3, 0))


FORMS = {
    "plain": save_npy,
    "f64": lambda path, values: save_npy(path, values.astype(np.float64)),
    "big-endian": lambda path, values: save_npy(path, values.astype(">f4")),
    "fortran": lambda path, values: save_npy(path, np.asfortranarray(values)),
    "version-3": save_version_3,
    "batch-axis": lambda path, values: save_npy(path, values[None]),
    "flat-heads": lambda path, values: save_npy(path, values.reshape(len(values), -1)),
    "batch-axis-flat-heads": lambda path, values: save_npy(
        path, values.reshape(1, len(values), -1)
    ),
    "raw": lambda path, values: values.tofile(f"{path}.f32"),
}


@pytest.fixture
def folder_dump(actual, tmp_path):
    return dump(actual, tmp_path / "my dump é")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_holds_the_same_values(gguf, tmp_path, form):
    # More than ten steps, and one with as many rows as there are heads.
    trace = record(gguf, tmp_path / "t.h5", "--steps", "20,8,1")
    folder = dump(trace, tmp_path / "dump", save=FORMS[form])
    (folder / "notes.txt").write_text("ignored")
    (folder / "step0" / "._embed.npy").write_text("ignored")
    assert passes("diff", trace, folder, "--exact")["coverage"]["judged"] == 71
    assert passes("check", folder, "--model", gguf)["numerics"]["source"] == "inferred"


def test_export_keeps_partial_rows_and_samples(folder_dump, gguf, tmp_path):
    np.save(folder_dump / "step0" / "logits.npy", np.load(folder_dump / "step0" / "logits.npy")[-1])
    np.save(folder_dump / "step0" / "sampled.npy", [511])
    output("export", folder_dump, "-o", tmp_path / "t.h5", "--model", gguf)
    assert traces.read(tmp_path / "t.h5")["rows/logits"].tolist() == list(range(27, 40))
    findings = judge("diff", folder_dump, tmp_path / "t.h5", "--exact", "--model", gguf)["findings"]
    assert [(found["site"], found["actual"]) for found in findings] == [("tokens", 511)]


def test_a_folder_without_steps_is_one_step(gguf, tmp_path):
    folder = dump(record(gguf, tmp_path / "t.h5", "--steps", 40), tmp_path / "dump")
    assert passes("check", folder / "step0", "--model", gguf)["run"]["steps"] == [40]


def test_meta_json_stands_for_the_attributes(folder_dump, gguf, folder):
    assert place(first("check", folder_dump, "--model", folder)) == (0, "q_proj")
    meta = {
        "model": str(folder),
        "qk_order": "interleaved",
        "precision": "f32",
        "numerics": {"attention": "fused"},
    }
    (folder_dump / "meta.json").write_text("\ufeff" + json.dumps(meta), encoding="utf-8")
    assert passes("check", folder_dump)["numerics"]["attention"] == "fused"


def test_a_lone_row_is_the_steps_last_unless_it_is_listed(folder_dump, gguf):
    logits = np.load(folder_dump / "step0" / "logits.npy")
    np.save(folder_dump / "step0" / "logits.npy", logits[-1])
    passes("check", folder_dump, "--model", gguf)
    np.save(folder_dump / "step0" / "logits.npy", logits[[3]])
    assert first("check", folder_dump, "--model", gguf)["position"] == 27
    np.save(folder_dump / "step0" / "logits.rows.npy", [3])
    passes("check", folder_dump, "--model", gguf)


def test_sampled_ids_are_held_to_the_logits(folder_dump, gguf):
    best = np.load(folder_dump / "step0" / "logits.npy").argmax(axis=1)
    np.save(folder_dump / "step0" / "sampled.npy", best[-1])
    passes("check", folder_dump, "--model", gguf)
    np.save(folder_dump / "step0" / "sampled.npy", best[0])
    found = first("check", folder_dump, "--model", gguf)
    assert (found["site"], found["position"], found["expected"], found["actual"]) == (
        "tokens",
        28,
        best[-1],
        best[0],
    )


def test_a_reset_must_be_stated(folder_dump, gguf):
    again = shutil.copytree(folder_dump / "step0", folder_dump / "step9")
    np.save(again / "positions.npy", np.arange(28))
    assert first("check", folder_dump, "--model", gguf)["site"] == "positions"
    np.save(again / "rewind.npy", [[0, 0]])
    passes("check", folder_dump, "--model", gguf)


def test_says_what_to_record_next(gguf, tmp_path):
    trace = record(gguf, tmp_path / "t.h5", "--inject", "gqa-mapping@2")
    for site, where, advice in (
        ("logits", (None, "logits"), "record layer_out in layers 0-3"),
        ("layer_out", (2, "layer_out"), "ffn_act, ffn_down in layer 2"),
    ):
        folder = dump(trace, tmp_path / site, lambda name, site=site: name.endswith(site))
        verdict = judge("check", folder, "--model", gguf)
        assert place(verdict["first"]) == where
        assert any(note.endswith(advice) for note in verdict["notes"])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("step0/layers.0.q_roped.npy", np.zeros((28, 128)), "did you mean 'q_rope'"),
        ("step0/layers.0.q_rope.npy", np.zeros((1, 8, 28, 16)), "put rows before heads"),
        ("step0/embed.npy", np.zeros((27, 128)), "the step's 28 rows"),
        ("step1/embed.npy", np.zeros((9, 64)), "not shaped like"),
        ("step0/embed.npy", np.zeros((28, 128), np.uint16), "floating-point"),
        ("step0/embed.npy", np.zeros((28, 128), complex), "'<c16' is not supported"),
        ("step1/layers.0.attn_probs.npy", np.zeros((9, 8, 9)), "it has 9 keys"),
        ("step0/tokens.npy", np.zeros(28), "must hold integers"),
        ("step0/positions.npy", np.arange(3), "3 values for 28 tokens"),
        ("step0/logits.rows.npy", np.arange(1, 29), "rows below 28"),
        ("embed.npy", np.zeros((28, 128)), "beside the step folders"),
    ],
)
def test_a_malformed_dump_is_named(folder_dump, gguf, name, values, message):
    np.save(folder_dump / name, values)
    assert message in refusal("check", folder_dump, "--model", gguf)


def test_a_dump_that_was_cut_short_is_an_error(folder_dump, gguf, tmp_path):
    file = folder_dump / "step4" / "logits.npy"
    file.write_bytes(file.read_bytes()[:-4])
    assert "step4/logits.npy: it is truncated" in refusal("check", folder_dump, "--model", gguf)
    (tmp_path / "empty").mkdir()
    assert "tokens.npy is missing" in refusal("check", tmp_path / "empty", "--model", gguf)


def test_ids_may_come_from_npy(gguf, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[1, 20, 3]], ">i8"))
    assert ids("tokenize", gguf, "--tokens-file", tmp_path / "ids.npy") == [1, 20, 3]


def test_verify_drives_a_command(gguf, tmp_path):
    model = shutil.copy(gguf, tmp_path / "it's $(a) model.gguf")
    verdict = passes(
        "verify", model, "--run", engine(), "-n", 2, "--steps", "30,7,1", "--out", tmp_path
    )
    assert (verdict["run"]["steps"], verdict["coverage"]["judged"]) == ([30, 7, 1, 1, 1, 1, 1], 71)
    assert verdict["drift"]["logits"]["top1_agreement"] == 1
    assert traces.read(tmp_path / "candidate.h5")["layers/0/q_rope"].shape == (42, 8, 16)
    passes("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")
    assert place(first("verify", gguf, "--run", engine("--inject", "rope-pairing@1"))) == (
        1,
        "q_rope",
    )
    assert first("verify", gguf, "--run", engine("--inject", "token-repeated"))["site"] == "tokens"
    assert (
        first("verify", gguf, "--run", engine("--precision", "f16"), "--precision", "f32")["site"]
        == "embed"
    )


def test_invariants_drive_a_command(gguf):
    assert place(
        first("invariants", gguf, "--run", engine("--inject", "attn-scale@1"), "--tokens", "1,2")
    ) == (1, "attn_scores")
    verdict = passes(
        "invariants", gguf, "--run", engine("--sites", "layer_out,logits"), "--tokens", "1,2,3,4,5"
    )
    assert [one["name"] for one in verdict["invariants"]] == [
        "chunks",
        "prefill",
        "decode",
        "repeat",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("exit 3",), "exit status 3"),
        (("kill -SEGV $$",), "signal 11"),
        (("true",), "wrote nothing"),
        (("sleep 60 & sleep 60", "--timeout", 0), "stopped after 0 s"),
        (("true", "--inject", "attn-scale"), "cannot reach"),
    ],
)
def test_a_command_that_fails_is_no_verdict(gguf, arguments, message):
    assert message in refusal("verify", gguf, "--run", *arguments)


def test_the_capture_header_is_c99_and_exports_its_functions(tmp_path):
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pedantic",
        "-shared",
        "-fPIC",
        "-DLOCKSTEP_DUMP_API=",
    ]
    header = ROOT / "harness" / "capture" / "lockstep_dump.h"
    subprocess.run(["cc", *flags, "-x", "c", header, "-o", tmp_path / "dump.so"], check=True)
    library, state = ctypes.CDLL(str(tmp_path / "dump.so")), ctypes.create_string_buffer(4104)
    assert library.lockstep_dump_open(state, bytes(tmp_path)) == 0
    assert library.lockstep_dump_step(state, (ctypes.c_int32 * 2)(7, 8), ctypes.c_size_t(2)) == 0
    assert np.load(tmp_path / "step0" / "tokens.npy").tolist() == [[7], [8]]


def test_the_example_engine_passes_until_it_is_broken(folder, tmp_path):
    engine = tiny_engine.build(tmp_path / "engine")
    assert passes("verify", folder, "--run", engine)["coverage"]["missing"] == []
    tiny_engine.build(engine, tiny_engine.BROKEN)
    found = first("verify", folder, "--run", engine)
    assert (place(found), found["cause"]) == ((0, "attn_context"), "gqa-mapping")
