"""Judges llama.cpp itself, through lockstep-llama."""

import shutil
import subprocess
from itertools import product

import numpy as np
import pytest

from tests.support.families import RECIPES
from tests.support.llama_cpp import CAPTURE, on_each_build
from tests.support.program import (
    first,
    listed,
    make_model,
    output,
    passes,
    place,
    refusal,
    run,
)

pytestmark = on_each_build

WIDE = ("--hidden", 256, "--ffn", 512, "--heads", 4, "--kv-heads", 2, "--layers", 2)


def ids(rows):
    return listed((i * 37 + 5) % 500 for i in range(rows))


def capture(model, tmp_path, *options, rows=96):
    job = ["--tokens", ids(rows), "--steps", f"{rows - 32},28,1"]
    command = [CAPTURE, "--model", model, "--output", tmp_path / "dump", "--threads", "2", *job]
    subprocess.run([*command, *options], check=True)
    return tmp_path / "dump"


def assert_no_alarm(dump, *options):
    coverage = passes("check", dump, *options)["coverage"]
    assert coverage["missing"] == coverage["unjudged"] == []


@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize("cache", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_every_cache(tmp_path, flash, cache):
    model = make_model(tmp_path / "m.gguf", *WIDE, "--head-dim", 128, "--type", "f16")
    assert_no_alarm(capture(model, tmp_path, "--flash-attn", flash, "--kv", cache))


@pytest.mark.parametrize("weights", ["bf16", "q8_0", "q4_0", "q5_1", "q4_k", "q6_k"])
def test_every_kind_of_product(tmp_path, weights):
    assert_no_alarm(capture(make_model(tmp_path / "m.gguf", *WIDE, "--type", weights), tmp_path))


@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize(
    "name", ["llama-biases", "llama-yarn", "qwen3", "gemma2", "gemma3", "phi3"]
)
def test_every_graph(tmp_path, name, flash):
    no_window = ("--window", 0) if name in ("qwen3", "phi3") else ()  # llama.cpp would ignore it
    recipe = [*RECIPES[name][: -2 if no_window else None], *no_window]
    assert_no_alarm(
        capture(make_model(tmp_path / "m.gguf", *recipe), tmp_path, "--flash-attn", flash)
    )


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_out_to_2048_positions(tmp_path, cache):
    model = make_model(tmp_path / "m.gguf", "--layers", 1, "--heads", 2, "--type", "q8_0")
    assert_no_alarm(capture(model, tmp_path, "--kv", cache, rows=2048))


def test_smollm2(smollm2_quantised, tmp_path):
    assert_no_alarm(capture(smollm2_quantised("Q4_K_M"), tmp_path))


@pytest.mark.parametrize(
    ("setting", "value", "where", "cause"),
    [
        ("rope.freq_base", 500000, (0, "q_rope"), "rope-theta"),
        ("attention.layer_norm_rms_epsilon", 1e-6, (0, "attn_norm"), "norm-eps"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, setting, value, where, cause):
    model = make_model(tmp_path / "m.gguf", *WIDE, "--type", "q4_k")
    found = first("check", capture(model, tmp_path, "--set", f"llama.{setting}={value}"))
    assert (place(found), found["cause"]) == (where, cause)
    assert found["diagnosis"]["parameter"]["value"] == value


def test_numerics_by_flag(tmp_path):
    model = make_model(tmp_path / "m.gguf", *WIDE, "--type", "q4_0")
    dump = capture(model, tmp_path)
    found = first("check", dump, "--precision", "f32")
    assert (place(found), found["cause"]) == ((0, "q_proj"), "precision-lower")
    (dump / "meta.json").unlink()
    assert_no_alarm(dump, "--model", model, "--profile", "llama.cpp")
    passes("check", dump, "--model", model, "--profile", "llama.cpp", "--sites", "layer_out")


def test_no_alarm_against_a_golden(tmp_path):
    model = make_model(tmp_path / "m.gguf", *WIDE, "--type", "q4_k")
    output("golden", model, "--tokens", ids(96), "-o", tmp_path / "golden.h5")
    for flash, cache in product(("on", "off"), ("f16", "q8_0")):
        dump = capture(model, tmp_path, "--flash-attn", flash, "--kv", cache)
        assert passes("diff", tmp_path / "golden.h5", dump, "--no-replay")["method"] == "golden"
        shutil.rmtree(dump)


@pytest.mark.parametrize("weights", ["q8_0", "q4_0", "q4_k"])
def test_our_q8_rounds_no_more_coarsely(tmp_path, weights):
    model = make_model(tmp_path / "m.gguf", *WIDE, "--type", weights)
    # From 32 rows on, a llama.cpp that was built with BLAS rounds nothing.
    job = ("verify", model, "--tokens", ids(96), "--steps", 28, "--kv", "f16")
    ours = passes(*job, "--precision", "q8")["drift"]["logits"]["kl_mean"]
    theirs = passes(*job, "--run", CAPTURE)["drift"]["logits"]["kl_mean"]
    assert 0 < ours < 1.2 * theirs


def test_as_a_run_command(gguf):
    assert "llama.cpp" in passes("verify", gguf, "--run", CAPTURE)["run"]["candidate"]


def test_as_a_run_command_it_uses_the_cache_that_was_asked_for(tmp_path):
    model = make_model(tmp_path / "m.gguf", *WIDE, "--type", "f16")

    def drift(*options):
        return passes("verify", model, "--run", CAPTURE, *options)["drift"]["logits"]["kl_mean"]

    assert drift() == drift("--kv", "f16") < drift("--kv", "q4_0") / 100
    lacking = run("verify", model, "--run", CAPTURE, "--kv", "fp8")
    assert lacking.returncode == 2 and "--kv must be" in lacking.stderr


def test_smollm2_in_iq4_xs(smollm2_quantised, smollm2, tmp_path):
    model = smollm2_quantised("IQ4_XS")
    assert "weights of type iq4_xs" in refusal("verify", model)
    assert_no_alarm(capture(model, tmp_path, rows=36))
    assert output("diff-models", smollm2, model).startswith("PASS")
    shutil.rmtree(tmp_path / "dump")
    wrong = capture(model, tmp_path, "--set", "llama.rope.freq_base=10000", rows=36)
    finding = first("check", wrong, "--layers", 0)
    assert (place(finding), finding["cause"]) == ((0, "q_rope"), "rope-theta")


@pytest.mark.parametrize(
    "kind",
    [
        "IQ3_S",
        "IQ3_XXS",
        "IQ2_S",
        "IQ1_M",
        "TQ2_0",
        "TQ1_0",
        "MXFP4",
        "NVFP4",
        "IQ2_XS",
        "IQ2_XXS",
        "IQ1_S",
    ],
)
def test_the_types_that_only_the_reference_reads(tmp_path, kind):
    """On random blocks, since llama-quantize makes most of these only with an importance matrix."""
    files = pytest.importorskip("tests.support.gguf_files")
    plain, name = make_model(tmp_path / "plain.gguf", *WIDE), "blk.1.ffn_up.weight"

    def with_blocks(file, seed):
        blocks = files.random_rows(files.gguf.GGMLQuantizationType[kind], 512, 256, seed, 30)
        return files.rewrite(plain, tmp_path / file, tensors={name: blocks})

    dump = capture(with_blocks("right.gguf", 0), tmp_path, rows=36)
    passes("check", dump)
    assert place(first("check", dump, "--model", with_blocks("other.gguf", 1))) == (1, "ffn_up")


@pytest.mark.parametrize(
    ("number", "values", "size"),
    [(41, 128, 18), (42, 64, 18), (43, 1, 1)],
    ids=["q1_0", "q2_0", "fp8"],
)
def test_the_types_that_the_gguf_package_lacks(
    llama_build, tmp_path, monkeypatch, number, values, size
):
    files = pytest.importorskip("tests.support.gguf_files")
    if number > 41 and llama_build == "llama-server":
        pytest.skip("needs a newer llama.cpp")
    monkeypatch.setitem(files.gguf.GGML_QUANT_SIZES, number, (values, size))
    blocks = np.random.default_rng(0).integers(0, 256, (512, 256 // values, size), np.uint8)
    blocks[..., min(1, size - 1)] &= 0xA7  # keeps a scale, or an FP8 value, small
    changed = {"blk.1.ffn_up.weight": (blocks.reshape(512, -1), number)}
    plain = make_model(tmp_path / "plain.gguf", *WIDE)
    dump = capture(files.rewrite(plain, tmp_path / "m.gguf", tensors=changed), tmp_path, rows=36)
    passes("check", dump)
    assert place(first("check", dump, "--model", plain)) == (1, "ffn_up")
