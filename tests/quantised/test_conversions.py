"""diff-models on quantised checkpoints."""

import pytest

from tests.support.described import tiny_models
from tests.support.program import judge
from tests.support.quantised import FORMATS, Checkpoint, awq_parts, gptq_parts, rewrite, torch

UP = "model.layers.1.mlp.up_proj"


def reasons(source, folder):
    return {one["name"]: one["reason"] for one in judge("diff-models", source, folder)["findings"]}


# Zero points that were forced to 0 cut off the negative weights.
@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "gptq-zero-points-of-0"])
def test_a_correct_conversion_agrees(source, tmp_path, kind):
    assert reasons(source, Checkpoint(source, tmp_path / "model", kind).folder) == {}


def one_row_doubled(matrix):
    scales = matrix.scales.clone()
    scales[5] *= 2
    return gptq_parts(matrix.but(scales=scales))


def one_row_moved(matrix):
    zeros = matrix.zeros.clone()
    zeros[5] += 4
    return gptq_parts(matrix.but(zeros=zeros))


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
@pytest.mark.parametrize(
    ("kind", "parts_of", "reason"),
    [
        ("gptq", lambda m: gptq_parts(m, less=0), "bad zero point"),
        ("gptq", one_row_moved, "bad zero point"),
        ("gptq", one_row_doubled, "bad scale"),
        ("gptq-g_idx", lambda m: gptq_parts(m.but(groups=m.groups.sort().values)), None),
        ("awq", lambda m: awq_parts(m, range(8)), "packing order"),
        ("fp8-block", lambda m: {"weight_scale_inv": 1 / m.scales}, "bad scale"),
        ("nvfp4", lambda m: {"weight_scale_2": torch.tensor(1 / m.factor)}, "bad scale"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_part_is_named(source, tmp_path, architecture, kind, parts_of, reason):
    if architecture != "llama":
        source = tiny_models.save(architecture, tmp_path / "source")
    checkpoint = Checkpoint(source, tmp_path / "right", kind)
    parts = parts_of(checkpoint.matrices[f"{UP}.weight"])

    def damage(tensors):
        tensors.update({f"{UP}.{name}": values for name, values in parts.items()})

    found = reasons(source, rewrite(checkpoint.folder, tmp_path / "wrong", damage))
    assert list(found) == [f"{UP}.weight"]
    assert reason in (None, found[f"{UP}.weight"])


@pytest.mark.parametrize("forgotten", [None, "self_attn.k_proj", "mlp.down_proj"])
def test_the_factors_that_awq_moves_must_cancel(source, tmp_path, forgotten):
    def smooth(tensors):
        torch.manual_seed(0)
        for maker, readers in {
            "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "self_attn.v_proj": ("self_attn.o_proj",),
            "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
            "mlp.up_proj": ("mlp.down_proj",),
        }.items():
            made = tensors[f"model.layers.1.{maker}.weight"]
            factors = torch.rand(len(made)) * 1.5 + 0.5
            made /= factors if made.ndim == 1 else factors[:, None]
            if maker == "self_attn.v_proj":  # each of its heads serves two
                factors = factors.view(2, 1, -1).expand(2, 2, -1).flatten()
            for reader in set(readers) - {forgotten}:
                tensors[f"model.layers.1.{reader}.weight"] *= factors

    smoothed = rewrite(source, tmp_path / "smoothed", smooth)
    found = reasons(source, Checkpoint(smoothed, tmp_path / "model", "awq").folder)
    blamed = {"mlp.down_proj": "mlp.up_proj"}.get(forgotten, forgotten)
    assert list(found) == ([f"model.layers.1.{blamed}.weight"] if forgotten else [])


def test_settings_and_tensors_of_any_architecture(tmp_path):
    source = tiny_models.save("olmo2", tmp_path / "source")

    def change(tensors):
        tensors["model.extra.weight"] = tensors.pop("model.norm.weight")

    found = reasons(source, rewrite(source, tmp_path / "other", change, rms_norm_eps=0.1))
    assert found == {
        "rms_norm_eps": None,
        "model.norm.weight": "missing",
        "model.extra.weight": "unexpected",
    }
