"""GPTQ, AWQ and the FP8 and FP4 formats, from checkpoints that the tests write."""

import json

import pytest

from tests.support.described import tiny_models
from tests.support.program import first, judge, listed, output, passes, place, refusal
from tests.support.quantised import (
    FORMATS,
    Checkpoint,
    eight_bit_floats,
    four_bit_floats,
    in_groups,
    nibbles,
    rewrite,
    round_inputs,
    to_fp8,
)
from tests.support.transformers_runs import TOKENS, load, torch

UP = "layers.1.mlp.up_proj"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_correct_engine_passes_and_the_source_weights_fail(source, tmp_path, run, kind, dtype):
    checkpoint = Checkpoint(source, tmp_path / "model", kind)
    passes("check", run(checkpoint.engine(dtype)), "--model", checkpoint.folder)
    if (kind, dtype) != ("gptq-v2-8", torch.bfloat16):  # whose steps are as fine as bf16's
        finding = first("check", run(load(source, dtype)), "--model", checkpoint.folder)
        assert place(finding) == (0, "q_proj")


def in_stretches(order):
    def misread(matrix):
        return matrix.but(
            levels=matrix.levels.unflatten(1, (-1, len(order)))[..., order].flatten(1)
        )

    return misread


def without_awq_order(matrix):
    def read(numbers):
        return numbers.unflatten(0, (-1, 8))[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(0, 1)

    return matrix.but(levels=read(matrix.levels), zeros=read(matrix.zeros))


FAULTS = [
    ("gptq", "zero-point-wrong", lambda m: m.but(zeros=m.zeros - 1)),
    ("gptq-v2-8", "zero-point-wrong", lambda m: m.but(zeros=m.zeros + 1)),
    ("gptq-3", "scale-wrong-axis", lambda m: m.but(scales=m.scales.T.reshape(m.scales.shape))),
    ("gptq", "packing-order", in_stretches([7, 6, 5, 4, 3, 2, 1, 0])),
    ("gptq-g_idx", "group-index-ignored", lambda m: m.but(groups=m.groups.sort().values)),
    ("awq", "packing-order", without_awq_order),
    ("awq", "zero-point-wrong", lambda m: m.but(zeros=0 * m.zeros)),
    ("fp8-tensor", "scale-dropped", lambda m: m.but(scales=m.scales**0)),
    ("fp8-static", "scale-inverted", lambda m: m.but(scales=1 / m.scales)),
    ("fp8-block", "scale-inverted", lambda m: m.but(scales=1 / m.scales)),
    ("fp8-block", "scale-wrong-axis", lambda m: m.but(scales=m.scales.reshape(4, -1).T)),
    (
        "fp8-channel",
        "scale-wrong-axis",
        lambda m: m.but(levels=m.levels * m.scales[:128, 0], scales=m.scales**0),
    ),
    ("nvfp4", "scale-dropped", lambda m: m.but(factor=1)),
    ("nvfp4", "packing-order", in_stretches([1, 0])),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "cause", "misread"), FAULTS, ids=lambda x: x if isinstance(x, str) else ""
)
def test_a_fault_is_placed_and_named(source, tmp_path, run, kind, cause, misread, dtype):
    checkpoint = Checkpoint(source, tmp_path / "model", kind)
    dump = run(checkpoint.engine(dtype, misread, UP))
    finding = first("check", dump, "--model", checkpoint.folder)
    assert (place(finding), finding["cause"]) == ((1, "ffn_up"), cause)


@pytest.mark.parametrize(("architecture", "kind"), [("olmo2", "awq"), ("mixtral", "fp8-block")])
def test_a_described_model(architecture, kind, tmp_path):
    source = tiny_models.save(architecture, tmp_path / "source")
    checkpoint = Checkpoint(source, tmp_path / "model", kind)
    model = ("--model", checkpoint.folder)
    passes("check", tiny_models.record_cached(checkpoint.engine(), tmp_path / "right"), *model)
    wrong = checkpoint.engine(
        misread=lambda m: m.but(scales=1 / m.scales.float()), where="1.self_attn.v"
    )
    finding = first("check", tiny_models.record_cached(wrong, tmp_path / "wrong"), *model)
    assert (place(finding), finding["cause"]) == ((1, "self_attn.v_proj"), "scale-inverted")
    assert passes_as_conversion(source, checkpoint.folder)


def passes_as_conversion(source, folder):
    return judge("diff-models", source, folder)["findings"] == []


def test_gpt2_holds_its_matrices_the_other_way_round(tmp_path):
    source = tiny_models.save("gpt2", tmp_path / "source")

    def is_conv1d(name):
        return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))

    checkpoint = Checkpoint(source, tmp_path / "model", "gptq", is_conv1d, transposed=True)
    dump = tiny_models.record_cached(checkpoint.engine(), tmp_path / "dump")
    passes("check", dump, "--model", checkpoint.folder)
    assert passes_as_conversion(source, checkpoint.folder)


def test_gpt_oss_in_mxfp4_as_transformers_reads_it(tmp_path):
    def quantise(tensors):
        for name in [one for one in tensors if one.endswith(("gate_up_proj", "down_proj"))]:
            weights = tensors.pop(name).float().mT
            matrix = four_bit_floats(weights.flatten(0, 1), exponents=True)
            blocks = (*weights.shape[:2], -1)
            tensors[f"{name}_blocks"] = nibbles(matrix.levels).reshape(*blocks, 16)
            tensors[f"{name}_scales"] = (matrix.scales.log2() + 127).byte().reshape(blocks)

    source = tiny_models.save("gpt_oss", tmp_path / "source", intermediate_size=64)
    config = {"quant_method": "mxfp4", "dequantize": True}
    folder = rewrite(source, tmp_path / "model", quantise, quantization_config=config)
    model = load(folder, torch.bfloat16)
    passes("check", tiny_models.record_cached(model, tmp_path / "right"), "--model", folder)
    assert passes_as_conversion(source, folder)
    model.model.layers[1].mlp.experts.down_proj.data[:, :32] *= 2  # one block's exponent
    wrong = tiny_models.record_cached(model, tmp_path / "wrong")
    assert first("check", wrong, "--model", folder)["layer"] == 1


def test_fp8_blocks_as_transformers_reads_them(source, tmp_path, run):
    config, _, parts = FORMATS["fp8-block"]
    kind = config | {"weight_block_size": [32, 32]}, lambda x: eight_bit_floats(x, 32, 32), parts
    folder = Checkpoint(source, tmp_path / "model", kind).folder
    passes("check", run(load(folder, torch.bfloat16)), "--model", folder)


def _set(name, value):
    return lambda tensors: tensors[name].view(-1).__setitem__(3, value)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gptq", lambda t: t.pop(f"model.{UP}.scales"), f"'model.{UP}.scales' is missing"),
        ("gptq-g_idx", lambda t: t.pop(f"model.{UP}.g_idx"), "g_idx' is missing"),
        ("gptq", _set(f"model.{UP}.g_idx", 4), "names group 4, and there are 4"),
        ("awq", _set(f"model.{UP}.scales", float("nan")), "holds nan at index 3"),
        ("awq", lambda t: t.update({f"model.{UP}.qzeros": t[f"model.{UP}.qzeros"][:3]}), "[3, 32]"),
        ("fp8-block", lambda t: t.pop(f"model.{UP}.weight_scale_inv"), "scale_inv' is missing"),
        (
            "fp8-block",
            lambda t: t.update({f"model.{UP}.weight_scale_inv": torch.ones(4, 6)}),
            "has shape [4, 6] where the groups of",
        ),
        ("fp8-static", lambda t: t[f"model.{UP}.input_scale"].zero_(), "one number above 0"),
        ("nvfp4", lambda t: t.update({"x.pre_quant_scale": torch.ones(1)}), "no part of any"),
    ],
)
def test_damage_is_refused_by_name(source, tmp_path, kind, change, message):
    folder = rewrite(Checkpoint(source, tmp_path / "whole", kind).folder, tmp_path / "bad", change)
    assert message in refusal("generate", folder, "--tokens", "1,2")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq' is not supported (supported: awq,"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"bits": 4}, "has no quant_method"),
    ],
)
def test_other_formats_are_refused_by_name(source, tmp_path, config, message):
    folder = Checkpoint(source, tmp_path / "model", (config, *FORMATS["gptq"][1:])).folder
    assert message in refusal("generate", folder, "--tokens", "1,2")


def test_old_gptq_folders_have_their_own_file_and_idle_biases(source, tmp_path, run):
    checkpoint = Checkpoint(source, tmp_path / "new", "gptq")

    def add_bias(tensors):
        tensors[f"model.{UP}.bias"] = torch.zeros(256)

    folder = rewrite(checkpoint.folder, tmp_path / "old", add_bias, quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    passes("check", run(checkpoint.engine()), "--model", folder, "--spec", "builtin")


def test_the_backends_decline_and_the_reference_runs_it(source, tmp_path, run):
    checkpoint = Checkpoint(source, tmp_path / "model", "awq")
    assert "quantization_config, so give your own engine" in refusal("verify", checkpoint.folder)
    golden = tmp_path / "golden.h5"
    output("golden", checkpoint.folder, "--tokens", listed(TOKENS[:24]), "-o", golden)
    passes("diff", golden, run(checkpoint.engine()), "--no-replay")
    assert first("diff", golden, run(load(source)), "--no-replay")["layer"] == 0


@pytest.mark.parametrize("kind", FORMATS)
def test_a_setting_that_is_not_reproduced_is_refused_by_name(source, tmp_path, kind):
    folder = Checkpoint(source, tmp_path / "model", kind).folder
    config = json.loads((folder / "config.json").read_text())
    command = ("generate", folder, "--tokens", 1, "-n", 1, "--ids")
    for rotation in (None, "hadamard"):
        config["quantization_config"]["rotation"] = rotation
        (folder / "config.json").write_text(json.dumps(config))
        assert "setting 'rotation'" in refusal(*command) if rotation else output(*command)


@pytest.mark.parametrize("sites", [(), ("--sites", "layer_out,logits")], ids=["all", "few"])
def test_vllm_rounds_fused_fp8_matrices_to_their_largest_scale(source, tmp_path, run, sites):
    checkpoint = Checkpoint(source, tmp_path / "model", "fp8-tensor")
    model = checkpoint.engine()
    for index, layer in enumerate(model.model.layers):
        for group in ("self_attn.q self_attn.k self_attn.v", "mlp.gate mlp.up"):
            paths = [f"{one}_proj" for one in group.split()]
            stored = [checkpoint.matrices[f"model.layers.{index}.{path}.weight"] for path in paths]
            largest = max(matrix.scales.max() for matrix in stored)
            for path in paths:
                weight = layer.get_submodule(path).weight
                weight.data = to_fp8(weight.data.half().float(), largest)
    round_inputs(model, in_groups(0, lambda x, largest: to_fp8(x, largest / 448)))
    passes("check", run(model), "--model", checkpoint.folder, *sites)
    model.model.layers[1].self_attn.v_proj.weight.data *= 1.5 if sites else 1.01
    assert first("check", run(model), "--model", checkpoint.folder, *sites)["layer"] == 1
