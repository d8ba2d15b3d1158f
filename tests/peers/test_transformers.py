"""Holds the reference to transformers site by site, and replay to transformers' own rounding."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.support import traces  # noqa: E402
from tests.support.program import ids, listed, make_model, passes, record  # noqa: E402
from tests.support.transformers_sites import record_sites  # noqa: E402

TOKENS = [(index * 37 + 5) % 251 for index in range(48)]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def sites_of(folder, tokens, dtype, attention="eager"):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return record_sites(load(folder, dtype=dtype, attn_implementation=attention), tokens)


def assert_reference_matches(folder, tokens, tmp_path):
    job = ("--tokens", listed(tokens), "--backend", "reference", "--float64")
    ours = traces.read(record(folder, tmp_path / "t.h5", *job))
    theirs = sites_of(folder, tokens, torch.float64)
    assert set(ours) == {*theirs, *traces.ROW_COLUMNS}
    for name, values in theirs.items():
        # Even in f64, transformers computes norms, RoPE angles and softmax in f32.
        assert ours[name].shape == values.shape
        error = np.abs(ours[name] - values).reshape(len(tokens), -1).max(axis=1)
        assert (error <= 3e-5 * np.abs(values).reshape(len(tokens), -1).max(axis=1)).all(), name


def assert_no_alarm(folder, tokens, precision, attention, tmp_path):
    sites = sites_of(folder, tokens, DTYPES[precision], attention)
    trace = traces.write(tmp_path / "t.h5", {**traces.one_step(tokens), **sites})
    verdict = passes("check", trace, "--model", folder)
    assert verdict["numerics"]["precision"] == precision
    assert verdict["coverage"]["missing"] == []


@pytest.fixture(scope="module")
def chat(smollm2):
    return ids(
        "tokenize",
        smollm2,
        "--prompt",
        "<|im_start|>user\nWhat is 12 × 3? Réponds vite.<|im_end|>\n",
    )


@pytest.mark.parametrize(
    "recipe",
    [
        (),
        ("--tied", "--type", "bf16", "--shards", 3, "--kv-heads", 8, "--rope-theta", 500000),
        (
            "--type",
            "f16",
            "--hidden",
            51,
            "--ffn",
            97,
            "--heads",
            3,
            "--kv-heads",
            1,
            "--head-dim",
            22,
        ),
    ],
)
def test_reference_on_a_random_model(tmp_path, recipe):
    assert_reference_matches(make_model(tmp_path / "model", *recipe), TOKENS, tmp_path)


def test_reference_on_stories(stories, tmp_path):
    assert_reference_matches(stories / "hf", TOKENS, tmp_path)


def test_reference_on_smollm2(smollm2, chat, tmp_path):
    assert_reference_matches(smollm2, chat, tmp_path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_on_a_random_model(folder, tmp_path, precision, attention):
    assert_no_alarm(folder, TOKENS, precision, attention, tmp_path)


@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_on_smollm2(smollm2, chat, tmp_path, precision):
    assert_no_alarm(smollm2, chat, precision, "eager", tmp_path)
