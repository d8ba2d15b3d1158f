"""Writes quantised checkpoints of the formats whose own libraries need a GPU, and runs them."""

import json
import shutil
from dataclasses import dataclass, replace

import numpy as np

from tests.support.transformers_runs import load, torch

from safetensors.torch import load_file, save_file  # isort: skip

FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Matrix:
    """[out, in], with a scale and a zero point for each block."""

    levels: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor  # of each input
    block_rows: int = 1
    factor: float = 1

    def values(self):
        def spread(table):
            return table.repeat_interleave(self.block_rows, 0)[: len(self.levels), self.groups]

        return (self.levels - spread(self.zeros)) * spread(self.scales.float()) * self.factor

    def but(self, **changes):
        return replace(self, **changes)


def _by_group(weight, groups, reduce):
    return torch.stack([reduce(weight[:, groups == g], 1) for g in groups.unique()], 1)


def integers(weight, bits=4, group=32, scattered=False, some_zeros=False):
    groups = torch.arange(weight.shape[1]) // group
    if scattered:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    low, high = _by_group(weight, groups, torch.amin), _by_group(weight, groups, torch.amax)
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    zeros[::3] *= not some_zeros
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return Matrix(levels, scales, zeros, groups)


def eight_bit_floats(weight, rows=None, columns=None):
    rows, groups = rows or len(weight), torch.arange(weight.shape[1]) // (columns or 2**30)
    by_row = _by_group(weight.abs(), groups, torch.amax)
    scales = torch.stack([part.amax(0) for part in by_row.split(rows)]) / 448
    matrix = Matrix(torch.ones_like(weight), scales, 0 * scales, groups, rows)
    return matrix.but(levels=(weight / matrix.values()).to(FP8).float())


def four_bit_floats(weight, exponents):
    groups = torch.arange(weight.shape[1]) // (32 if exponents else 16)
    scales = _by_group(weight.abs(), groups, torch.amax) / 6
    factor = 1 if exponents else float(scales.max() / 448)
    scales = scales.log2().ceil().exp2() if exponents else (scales / factor).to(FP8).float()
    matrix = Matrix(torch.ones_like(weight), scales, 0 * scales, groups, 1, factor)
    steps = weight / matrix.values()
    return matrix.but(levels=FP4_VALUES[(steps[..., None] - FP4_VALUES).abs().argmin(-1)])


def words(numbers, bits):
    """Each row as a stream of bits in 32-bit words."""
    stream = numbers.long().numpy()[..., None] >> np.arange(bits) & 1
    packed = np.packbits(stream.reshape(len(numbers), -1).astype(np.uint8), 1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def nibbles(levels):
    codes = (levels[..., None] == FP4_VALUES).byte().argmax(-1).byte()
    return codes[..., ::2] | codes[..., 1::2] << 4


def gptq_parts(matrix, bits=4, less=1):
    """GPTQModel subtracts from whole words, where the zero points fill them."""
    zeros = matrix.zeros.T
    by_word = words(zeros, bits) - words(torch.full_like(zeros, less), bits)
    return {
        "qweight": words(matrix.levels, bits).T,
        "qzeros": words(zeros - less, bits) if 32 % bits else by_word,
        "scales": matrix.scales.T,
        "g_idx": matrix.groups.int(),
    }


def awq_parts(matrix, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    def packed(numbers):
        return words(numbers.T.unflatten(1, (-1, 8))[..., list(order)].flatten(1), 4)

    return {
        "qweight": packed(matrix.levels),
        "qzeros": packed(matrix.zeros),
        "scales": matrix.scales.T,
    }


def fp8_parts(matrix, name="weight_scale", **more):
    return {"weight": matrix.levels.to(FP8), name: matrix.scales, **more}


def nvfp4_parts(matrix):
    return {
        "weight": nibbles(matrix.levels),
        "weight_scale": matrix.scales.to(FP8),
        "weight_scale_2": torch.tensor(matrix.factor),
    }


def _gptq(bits, some_zeros=False, **settings):
    less = 0 if settings.get("checkpoint_format") == "gptq_v2" else 1
    return (
        {"quant_method": "gptq", "bits": bits, "group_size": 32, **settings},
        lambda weight: integers(weight, bits, 32, settings.get("desc_act", False), some_zeros),
        lambda matrix: gptq_parts(matrix, bits, less),
    )


# By name: the quantization_config, what quantises a weight, and what gives its tensors.
FORMATS = {
    "gptq": _gptq(4),
    "gptq-g_idx": _gptq(4, desc_act=True),
    "gptq-zero-points-of-0": _gptq(4, some_zeros=True),
    "gptq-3": _gptq(3),
    "gptq-v2-8": _gptq(8, checkpoint_format="gptq_v2"),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
        integers,
        awq_parts,
    ),
    "fp8-tensor": ({"quant_method": "fp8"}, eight_bit_floats, fp8_parts),
    "fp8-static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        eight_bit_floats,
        lambda matrix: fp8_parts(matrix, input_scale=torch.tensor(0.011)),
    ),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [48, 32]},
        lambda weight: eight_bit_floats(weight, 48, 32),
        lambda matrix: fp8_parts(matrix, "weight_scale_inv"),
    ),
    "fp8-block-as-deepseek": (
        {"quant_method": "fp8", "weight_block_size": [48, 32]},
        lambda weight: eight_bit_floats(weight, 48, 32),
        lambda matrix: fp8_parts(matrix, "scale"),
    ),
    "fp8-channel": (
        {"quant_method": "fbgemm_fp8"},
        lambda weight: eight_bit_floats(weight, 1),
        fp8_parts,
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda weight: four_bit_floats(weight, exponents=False),
        nvfp4_parts,
    ),
}


def rewrite(source, target, change, **settings):
    """A copy of a folder, after change(tensors), and with more in its config.json."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    tensors = {name: x.clone() for name, x in load_file(source / "model.safetensors").items()}
    change(tensors)
    save_file({name: x.contiguous() for name, x in tensors.items()}, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | settings))
    return target


def is_projection(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


class Checkpoint:
    def __init__(self, source, target, kind, chosen=is_projection, transposed=False):
        config, quantise, parts_of = FORMATS[kind] if isinstance(kind, str) else kind
        self.source, self.transposed, self.matrices = source, transposed, {}

        def change(tensors):
            for name in filter(chosen, list(tensors)):
                weight = tensors.pop(name).float()
                self.matrices[name] = matrix = quantise(weight.T if transposed else weight)
                module = name.removesuffix("weight")
                tensors |= {module + part: x for part, x in parts_of(matrix).items()}

        self.folder = rewrite(source, target, change, quantization_config=config)

    def engine(self, dtype=torch.float32, misread=None, where=""):
        """transformers on the dequantised weights, with misread(matrix) in some of them."""

        def change(tensors):
            for name, matrix in self.matrices.items():
                values = (misread(matrix) if misread and where in name else matrix).values()
                tensors[name] = values.T if self.transposed else values

        return load(rewrite(self.source, self.folder.with_name("dequantised"), change), dtype)


def round_inputs(model, rounded):
    """Inside each projection, so that the recorded inputs are not rounded."""
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.forward = lambda x, own=module.forward: own(rounded(x.float()).to(x.dtype))
    return model


def to_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(FP8).float() * scale


def in_groups(size, rounded):
    """rounded(values, largest) for each group. None is a whole step, and 0 a token."""

    def by_group(x):
        groups = x.reshape(1, -1) if size is None else x.reshape(-1, size or x.shape[-1])
        return rounded(groups, groups.abs().amax(1, keepdim=True)).reshape(x.shape)

    return by_group


def dynamic_fp8(size):
    return in_groups(size, lambda x, largest: to_fp8(x, largest / 448))


def dynamic_int8(size):
    return in_groups(size, lambda x, largest: (x / (largest / 127)).round() * (largest / 127))
