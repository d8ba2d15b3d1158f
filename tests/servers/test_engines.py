"""Batches in the engines other than transformers, and runs that start in the middle."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.support.llama_cpp import CAPTURE, on_each_build
from tests.support.program import first, judge, listed, output, passes, place, refusal

PROMPTS = [[*range(5, 25), *range(40 * n, 40 * n + 3 + 2 * n)] for n in range(1, 5)]


@on_each_build
def test_llama_cpp_with_four_sequences_and_a_shared_prefix(gguf, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(map(listed, PROMPTS)))

    def recorded(name, *options):
        job = ["--prompts-file", prompts, "--steps", "4,1", "--output", tmp_path / name]
        subprocess.run([CAPTURE, "--model", gguf, *job, *options], check=True)
        return tmp_path / name

    verdict = passes("check", recorded("right"), "--prompts-file", prompts)
    assert verdict["coverage"]["rows"] == sum(map(len, PROMPTS)) - 3 * 20
    wrong = recorded("wrong", "--set", "llama.rope.freq_base=500000")
    assert first("check", wrong)["cause"] == "rope-theta"


@on_each_build
def test_an_engine_that_takes_batches_gets_more_invariants_and_a_batched_sweep(gguf):
    engine = ("--run", CAPTURE, "--kv", "f16")
    verdict = passes("invariants", gguf, *engine, "--batches")
    assert {"rollback", "sequences", "reset"} < {one["name"] for one in verdict["invariants"]}
    assert any(note.startswith("batch invariance:") for note in verdict["notes"])
    sweep = ("sweep", gguf, *engine, "--max-tokens", 3)
    assert passes(*sweep, "--batches")["sweep"]["runs"] == 2 * passes(*sweep)["sweep"]["runs"]
    ignoring = f"env -u LOCKSTEP_SEQUENCES_FILE {CAPTURE}"
    assert "LOCKSTEP_SEQUENCES_FILE" in refusal("invariants", gguf, "--run", ignoring, "--batches")


def test_batch_invariance_is_information_unless_it_is_required(gguf):
    """The avx backend has other kernels for a single row."""
    note = next(one for one in passes("invariants", gguf)["notes"] if "invariance" in one)
    verdict = judge("invariants", gguf, "--require-batch-invariance")
    assert "batch-invariance" in {one["name"] for one in verdict["invariants"]}
    if finding := verdict["first"]:
        assert f"from layer {finding['layer']}, {finding['site']} on" in note
    else:
        assert "did not depend" in note


def test_mlx_lm_generates_a_batch_whose_sequences_join_and_leave(folder, tmp_path):
    runs = pytest.importorskip("tests.support.transformers_runs")
    model, _ = pytest.importorskip("mlx_lm.utils").load_model(folder)
    generation = pytest.importorskip("mlx_lm.generate")

    def recorded(name):
        with runs.lockstep.record(model, tmp_path / name, source=folder):
            server = generation.BatchGenerator(model, completion_batch_size=3, prefill_batch_size=2)
            server.insert([one[15:] for one in PROMPTS], [2, 5, 3, 2])
            while any(server.next()):
                pass
        return tmp_path / name

    dump = recorded("right")
    assert len({*np.concatenate([np.load(one) for one in dump.glob("*/sequences.npy")])}) == 4
    passes("check", dump)
    model.layers[2].mlp.up_proj.weight *= 1.1
    assert place(first("check", recorded("wrong"))) == (2, "ffn_up")


def test_onnx_runtime_with_a_batch(folder, tmp_path):
    runs = pytest.importorskip("tests.support.onnx_runs")
    model = pytest.importorskip("tests.support.transformers_runs").load(folder)
    session = runs.export(model, tmp_path / "model.onnx", lines=3)
    assert (
        passes("check", runs.recorded(session, tmp_path / "dump", folder))["coverage"]["rows"] == 66
    )


@pytest.fixture
def nodes(gguf, tmp_path):
    """The dumps of a prefill node and of a decode node, with any fault in both."""

    def split(*fault):
        output("trace", gguf, "-o", tmp_path / "run.h5", "--steps", "30,1", *fault)
        output("export", tmp_path / "run.h5", "-o", tmp_path / "decode")
        (tmp_path / "prefill").mkdir()
        shutil.copy(tmp_path / "decode" / "meta.json", tmp_path / "prefill")
        (tmp_path / "decode" / "step0").rename(tmp_path / "prefill" / "step0")
        return tmp_path / "prefill", tmp_path / "decode"

    return split


def test_a_decode_node_is_judged_as_far_as_it_can_be(nodes):
    prefill, decode = nodes()
    assert "starts at position 30" in refusal("check", decode)
    coverage = passes("check", decode, "--allow-partial")["coverage"]
    assert {path.split("/")[-1] for path in coverage["unjudged"]} == {
        "attn_scores",
        "attn_probs",
        "attn_context",
    }
    together = passes("check", decode, "--after", prefill)["coverage"]
    assert (together["rows"], together["unjudged"]) == (40, [])


def test_a_fault_on_a_decode_node_is_named(nodes):
    finding = first("check", nodes("--inject", "rope-theta@1")[1], "--allow-partial")
    assert (place(finding), finding["cause"]) == ((1, "q_rope"), "rope-theta")


def test_a_cache_that_is_handed_over_wrongly_shows_in_both_together(nodes, gguf):
    prefill, decode = nodes()
    shutil.rmtree(prefill)
    other = prefill.with_name("other.h5")
    output("trace", gguf, "-o", other, "--tokens", listed(range(30)), "--steps", 30)
    finding = first("check", decode, "--after", other)
    assert (place(finding), finding["position"]) == ((0, "attn_context"), 30)
