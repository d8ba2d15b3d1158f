"""Bad conversions, made with the gguf package."""

import json

import numpy as np
import pytest

gguf_package = pytest.importorskip("gguf")

from tests.support.families import RECIPES  # noqa: E402
from tests.support.gguf_files import rewrite, tensors_of  # noqa: E402
from tests.support.program import judge, make_model, refusal, run  # noqa: E402

Type = gguf_package.GGMLQuantizationType


def halves(rows):
    return rows.reshape(-1, 8, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def interleaved(rows):
    return rows.reshape(-1, 2, 8, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def with_row(value):
    return lambda rows: np.where(np.arange(len(rows))[:, None] == 77, value, rows)


def findings(tmp_path, name, settings=(), change=None):
    folder = make_model(tmp_path / "m", *RECIPES[name])
    good = make_model(tmp_path / "good.gguf", *RECIPES[name])
    tensors = change(tensors_of(good)) if change else {}
    verdict = judge("diff-models", folder, rewrite(good, tmp_path / "bad.gguf", settings, tensors))
    return [(found["kind"], found["name"], found["reason"]) for found in verdict["findings"]]


@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("name", "tensor", "change", "reason"),
    [
        ("llama", "blk.1.attn_output.weight", np.transpose, "transposed"),
        ("llama", "blk.1.attn_q.weight", np.transpose, "transposed"),
        ("llama", "blk.2.ffn_up.weight", np.transpose, "transposed"),
        ("llama", "blk.2.ffn_down.weight", lambda rows: rows.T.reshape(rows.shape), "transposed"),
        ("llama", "blk.0.attn_k.weight", halves, "not permuted"),
        ("llama-biases", "blk.3.attn_q.bias", halves, "not permuted"),
        ("qwen2", "blk.0.attn_q.weight", interleaved, "permuted"),
        ("gemma2", "blk.1.post_ffw_norm.weight", lambda gains: gains - 1, "gain offset"),
        ("llama", "output_norm.weight", lambda gains: gains + 1, "gain offset"),
        ("llama", "token_embd.weight", lambda rows: rows * 1.05, "scaled"),
        ("llama", "blk.1.ffn_gate.weight", lambda rows: rows[:-1], "wrong shape"),
        ("llama", "blk.1.ffn_gate.weight", with_row(0), None),
        ("llama", "blk.1.attn_v.weight", np.zeros_like, "scaled"),
        ("phi3", "blk.1.ffn_up.weight", lambda rows: np.roll(rows, 352, axis=0), None),
    ],
)
def test_names_the_tensor_and_the_reason(tmp_path, name, tensor, change, reason, kind):
    def plant(tensors):
        values = np.ascontiguousarray(change(tensors[tensor]), np.float32)
        return {tensor: (gguf_package.quantize(values, kind), kind) if values.ndim == 2 else values}

    assert set(findings(tmp_path, name, change=plant)) == {("tensor", tensor, reason)}


def test_nan_is_a_difference(tmp_path):
    def plant(tensors):
        return {"output.weight": with_row(np.float32("nan"))(tensors["output.weight"])}

    assert findings(tmp_path, "llama", change=plant) == [("tensor", "output.weight", None)]


@pytest.mark.parametrize(
    ("name", "tensors", "expected"),
    [
        ("llama", {"output.weight": None}, ("tensor", "output.weight", "tied")),
        ("llama", {"blk.2.ffn_up.weight": None}, ("tensor", "blk.2.ffn_up.weight", "missing")),
        ("llama", {"blk.9.x": np.zeros(4, np.float32)}, ("tensor", "blk.9.x", "unexpected")),
        ("llama-llama3", {"rope_freqs.weight": None}, ("setting", "rope_scaling", None)),
        ("qwen2", {"blk.0.attn_q.bias": None}, ("setting", "qkv_bias", None)),
    ],
)
def test_names_what_is_missing_or_extra(tmp_path, name, tensors, expected):
    assert findings(tmp_path, name, change=lambda _: tensors)[0] == expected


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("llama", {"llama.rope.freq_base": 5e5}, ("setting", "rope_theta")),
        ("llama", {"llama.attention.layer_norm_rms_epsilon": 1e-6}, ("setting", "norm_eps")),
        ("gemma2", {"gemma2.attn_logit_softcapping": None}, ("setting", "score_cap")),
        ("gemma3", {"gemma3.attention.sliding_window": 8}, ("setting", "window")),
        ("llama", {"tokenizer.ggml.add_bos_token": False}, ("vocabulary", "ids before a prompt")),
        (
            "llama",
            {"tokenizer.ggml.add_space_prefix": False},
            ("vocabulary", "ids of a sample text"),
        ),
        (
            "llama",
            {"tokenizer.ggml.tokens": ["<unk>", "<s>", *map(str, range(510))]},
            ("vocabulary", "token 2"),
        ),
    ],
)
def test_names_the_setting_or_token(tmp_path, name, settings, expected):
    assert findings(tmp_path, name, settings) == [(*expected, None)]


@pytest.mark.parametrize(
    ("role", "adds", "token", "where"),
    [
        ("bos", False, "<s>", "ids before a prompt"),
        ("eos", True, "</s>", "ids after a prompt"),
        ("eos", True, {"content": "</s>"}, "ids after a prompt"),
    ],
)
def test_tokenizer_config_overrules_tokenizer_json(gguf, tmp_path, role, adds, token, where):
    folder = make_model(tmp_path / "m")
    settings = {f"add_{role}_token": adds, f"{role}_token": token}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    converted = gguf_package.SpecialVocab(folder).add_special_token[role]
    faithful = rewrite(gguf, tmp_path / "m.gguf", {f"tokenizer.ggml.add_{role}_token": converted})
    verdict = judge("diff-models", folder, faithful)
    assert (verdict["findings"], verdict["coverage"]["vocabulary"]) == ([], True)
    assert f"add_{role}_token in tokenizer_config.json" in verdict["notes"][0]
    assert [found["name"] for found in judge("diff-models", folder, gguf)["findings"]] == [where]


def test_text_and_errors(folder, gguf, tmp_path):
    rows = halves(tensors_of(gguf)["blk.0.attn_q.weight"])
    bad = rewrite(gguf, tmp_path / "bad.gguf", tensors={"blk.0.attn_q.weight": rows})
    text = run("diff-models", folder, bad).stdout
    assert text.startswith("DIFFERENT at tensor blk.0.attn_q.weight: not permuted\n")
    assert "no such file" in refusal("diff-models", folder, tmp_path / "absent.gguf")
