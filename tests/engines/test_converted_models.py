"""`diff-models` on architectures that are not built in, and folders that mlx-lm has converted."""

import json
import shutil

import numpy as np
import pytest

from tests.support.described import tiny, tiny_models
from tests.support.program import first, judge, passes, place, refusal

gguf = pytest.importorskip("gguf")

from safetensors.numpy import load_file, save_file  # noqa: E402

from tests.support.gguf_files import rewrite  # noqa: E402
from tests.support.tiny_ggufs import converted_granite, converted_qwen3_moe, interleaved  # noqa: E402


def differences(source, conversion):
    verdict = judge("diff-models", source, conversion)
    assert verdict["verdict"] != "error", verdict["error"]
    return [(one["name"], one["reason"]) for one in verdict["findings"]]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    home = tmp_path_factory.mktemp("moe")
    return tiny_models.save("qwen3_moe", home / "model", eos_token_id=None)


def swap(one, other):
    return lambda all: all.update({one: all[other], other: all[one]})


def joined(*names):
    return lambda all: all.update({QKV: np.concatenate([all.pop(name) for name in names])})


def change(name, how):
    return lambda all: all.update({name: how(all.get(name))})


Q, K, V, QKV = (f"blk.2.attn_{word}.weight" for word in ("q", "k", "v", "qkv"))
GATE, UP, DOWN = (f"blk.2.ffn_{word}_exps.weight" for word in ("gate", "up", "down"))
FIRST_NORM, NORM = "blk.2.attn_norm.weight", "blk.2.ffn_norm.weight"
SLIPS = {
    "none": (lambda all: None, []),
    "joined": (joined(Q, K, V), []),
    "joined wrongly": (joined(Q, V, K), [(QKV, "reordered")]),
    "permuted": (change(Q, interleaved), [(Q, "permuted")]),
    "transposed": (change(Q, np.transpose), [(Q, None)]),
    "k for v": (swap(K, V), [(K, None), (V, None)]),
    "gate for up": (swap(GATE, UP), [(GATE, None), (UP, None)]),
    "norms": (swap(FIRST_NORM, NORM), [(FIRST_NORM, None), (NORM, None)]),
    "layers": (swap(V, "blk.3.attn_v.weight"), [(V, None), ("blk.3.attn_v.weight", None)]),
    "experts": (change(DOWN, lambda stack: stack[::-1]), [(DOWN, "reordered")]),
    "scaled": (change(DOWN, lambda stack: 1.02 * stack), [(DOWN, "scaled")]),
    "gain": (change(NORM, lambda gain: gain + 1), [(NORM, "gain offset")]),
    "tied": (lambda all: all.pop("output.weight"), [("token_embd.weight", "tied")]),
    "extra": (
        change("blk.2.attn_q.bias", lambda _: np.ones(64)),
        [("blk.2.attn_q.bias", "unexpected")],
    ),
    "missing": (lambda all: all.pop(V), [("model.layers.2.self_attn.v_proj.weight", "missing")]),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_gguf_files_tensors_are_found_by_value(moe, tmp_path, slip):
    how, expected = SLIPS[slip]
    assert differences(moe, converted_qwen3_moe(moe, tmp_path / "m.gguf", how)) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope.freq_base", 500.0),
        ("attention.layer_norm_rms_epsilon", 1e-5),
        ("attention.head_count_kv", 4),
        ("expert_used_count", 1),
        ("rope.scaling.type", "yarn"),
    ],
)
def test_a_gguf_files_wrong_setting_is_named(moe, tmp_path, key, value):
    right = converted_qwen3_moe(moe, tmp_path / "right.gguf")
    wrong = rewrite(right, tmp_path / "wrong.gguf", {f"qwen3moe.{key}": value})
    assert differences(moe, wrong) == [(key, None)]


def test_what_cannot_be_compared_in_a_gguf_file_is_a_gap(moe, tmp_path):
    right = converted_qwen3_moe(moe, tmp_path / "right.gguf")
    other = rewrite(right, tmp_path / "other.gguf", {"qwen3moe.new_factor": 2.0})
    assert "qwen3moe.new_factor was not compared" in refusal("diff-models", moe, other)
    fields = gguf.GGUFReader(right).fields
    renamed = {name: None for name in fields if name.startswith("qwen3moe.")}
    renamed |= {name.replace("qwen3moe", "new"): fields[name].contents() for name in renamed}
    unknown = rewrite(right, tmp_path / "new.gguf", renamed | {"general.architecture": "new"})
    assert "arranges the tensors of 'new'" in refusal("diff-models", moe, unknown)
    assert judge("diff-models", moe, unknown, "--allow-partial")["verdict"] == "pass"


def test_granite_needs_its_rows_interleaved_and_its_factors(tmp_path):
    factors = {"attention_multiplier": 0.3, "residual_multiplier": 0.2, "eos_token_id": None}
    source = tiny_models.save("granite", tmp_path / "model", attention_bias=True, **factors)

    def found(*arranged, **changes):
        return differences(
            source, converted_granite(source, tmp_path / "m.gguf", *arranged, **changes)
        )

    assert found() == []
    assert found(residual_scale=None) == [("residual_scale", None)]
    assert found(np.copy)[0] == ("blk.0.attn_q.weight", "not permuted")


def test_a_setting_that_only_one_folder_states_is_compared_with_its_default(moe, tmp_path):
    config = json.loads((moe / "config.json").read_text())

    def found(**changes):
        other = shutil.copytree(moe, tmp_path / "other", dirs_exist_ok=True)
        settings = {key: value for key, value in (config | changes).items() if value != "absent"}
        (other / "config.json").write_text(json.dumps(settings))
        return differences(moe, other)

    assert found(rms_norm_eps="absent", written_by="someone") == []
    assert found(num_experts_per_tok="absent") == [("num_experts_per_tok", None)]


@pytest.mark.parametrize(
    ("kind", "bits"), [("qwen3_next", 4), ("deepseek_v3", None), ("mixtral", 4), ("lfm2_moe", None)]
)
def test_a_folder_that_mlx_has_converted(tmp_path, kind, bits):
    """Its tensors are renamed, its experts stacked, and in Qwen3-Next its gains shifted."""
    pytest.importorskip("mlx_lm")
    from scripts import tiny_mlx

    no_window = {"sliding_window": None} if kind == "mixtral" else {}  # mlx-lm would ignore it
    source = tiny(kind, tmp_path, **no_window).folder
    folder = tiny_mlx.convert(source, tmp_path / "mlx", bits)
    assert differences(source, folder) == []
    model = tiny_mlx.load(folder, "f32")
    passes("check", tiny_mlx.record_cached(model, tmp_path / "right"), "--model", folder)
    norm = "operator_norm" if kind == "lfm2_moe" else "input_layernorm"
    model.layers[1][norm].weight += 1
    wrong = tiny_mlx.record_cached(model, tmp_path / "wrong")
    assert place(first("check", wrong, "--model", folder)) == (1, norm)

    tensors, name = load_file(folder / "model.safetensors"), f"model.layers.1.{norm}.weight"
    tensors[name] = tensors[name] + 1
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    assert [found for found, _ in differences(source, folder)] == [name]
