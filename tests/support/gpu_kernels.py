"""Imitations, in numpy, of how llama.cpp's GPU kernels round. They share no code with Lockstep."""

import gguf
import numpy as np

# The bytes of a block that hold its levels.
LEVELS = {"Q4_0": (2, 18), "Q5_0": (2, 22), "Q4_1": (4, 20), "Q2_K": (16, 80), "Q4_K": (16, 144)}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def f16(x):
    return np.asarray(x).astype(np.float16).astype(np.float64)


def in_bits(x, bits, rounding=np.rint):
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(fraction * 2**bits), exponent - bits)


def bf16(x):
    return in_bits(x, 8)


def blocks(x, size):
    return x.reshape(*x.shape[:-1], -1, size)


def largest(x):
    return abs(x).max(-1, keepdims=True)


class Weights:
    def __init__(self, tensor):
        self.kind, self.stored = tensor.tensor_type, np.array(tensor.data)
        self.values = gguf.dequantize(self.stored, self.kind).astype(np.float64)

    def at_level_0(self):
        stored = blocks(self.stored.copy(), gguf.GGML_QUANT_SIZES[self.kind][1])
        stored[..., slice(*LEVELS[self.kind.name])] = 0
        return gguf.dequantize(stored.reshape(self.stored.shape), self.kind).astype(np.float64)


# Products, of inputs and Weights.


def in_8_bits(size, unrounded_sums):
    def product(x, weights):
        step = largest(blocks(x, size)) / 127
        levels = np.rint(blocks(x, size) / step)
        sums = blocks(x if unrounded_sums else (levels * step).reshape(x.shape), 16).sum(-1)
        # Only Q2_K has an offset for each 16.
        sums, each = (sums, 16) if size == 64 else (blocks(sums, 2).sum(-1), 32)
        offsets = weights.at_level_0()
        scaled = (levels * f16(step)).reshape(x.shape) @ (weights.values - offsets).T
        return scaled + f16(sums) @ f16(offsets[:, ::each]).T

    return product


def in_8_bits_with_f32_scales(x, weights):
    step = largest(blocks(x, 32)) / 127
    return (np.rint(blocks(x, 32) / step) * step).reshape(x.shape) @ weights.values.T


def with_factors(of_inputs, of_weights):
    return lambda x, weights: of_inputs(x) @ of_weights(weights.values).T


def cut_to_tf32(x):
    return in_bits(x, 11, np.trunc)


def summed_in_f16(at_once):
    def product(x, weights):
        x, values, total = f16(x), f16(weights.values), 0
        for first in range(0, x.shape[1], at_once):
            part = slice(first, first + at_once)
            total = f16(total + x[:, part] @ values[:, part].T)
        return total

    return product


def offset_taken_off_last(x, weights):
    offsets = weights.at_level_0()
    parts = [
        x.astype(np.float32) @ one.astype(np.float32).T
        for one in (weights.values - offsets, offsets)
    ]
    return parts[0] + parts[1]


def _nearest_fp4(x, scale):
    return np.sign(x) * scale * FP4[abs(abs(x / scale)[..., None] - FP4).argmin(-1)]


def in_mxfp4(x, weights):
    scale = 2 ** (np.rint(np.log2(largest(blocks(x, 32)))) - 2)
    return _nearest_fp4(blocks(x, 32), scale).reshape(x.shape) @ weights.values.T


def in_nvfp4(x, weights):
    """Of five neighbouring scales, a block takes the one with the least error."""
    of_row = largest(x)[..., None] / (6 * 448)
    own = blocks(x, 16) / of_row
    first = in_bits(largest(own) / 6, 4)
    spacing = 2 ** (np.floor(np.log2(first)) - 3)
    tries = np.array(
        [_nearest_fp4(own, np.minimum(first + n * spacing, 448)) for n in range(-2, 3)]
    )
    best = ((tries - own) ** 2).sum(-1, keepdims=True).argmin(0)
    return (np.take_along_axis(tries, best[None], 0)[0] * of_row).reshape(
        x.shape
    ) @ weights.values.T


# Attention of one head, given its scores' factors.


def cached(x, kind):
    if kind in ("f16", "bf16"):
        return f16(x) if kind == "f16" else bf16(x)
    kind = gguf.GGMLQuantizationType[kind.upper()]
    return gguf.dequantize(gguf.quantize(x.astype(np.float32), kind), kind).astype(np.float64)


def weighed(scores, v, keys_at_once=None):
    """With `keys_at_once`, the probabilities and the running sum are in f16."""
    scores = np.where(np.tri(len(scores), dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(1, keepdims=True))
    total = shares @ v if keys_at_once is None else 0
    for first in range(0, len(v) if keys_at_once else 0, keys_at_once or 1):
        part = slice(first, first + keys_at_once)
        total = f16(total + f16(shares[:, part]) @ f16(v[part]))
    return total / shares.sum(1, keepdims=True)


def cuda_tensor_cores(q, k, v, scale):
    return weighed(f16(f16(q) * f16(scale)) @ f16(k).T, v, 16)


def cuda_vector_kernel(q, k, v, scale):
    return weighed(scale * q @ k.T, v)


def cuda_vector_kernel_on_q4_0(q, k, v, scale):
    q, keys = blocks(scale * q, 32), blocks(k, 32)
    step = largest(q) / 127
    rounded = np.rint(q / step) * step
    offsets = np.take_along_axis(keys, abs(keys).argmax(-1)[..., None], -1)[..., 0]
    return weighed(rounded.reshape(k.shape) @ k.T + (q - rounded).sum(-1) @ offsets.T, v)


def cuda_without_flash(rounded):
    return lambda q, k, v, scale: weighed(scale * rounded(q) @ rounded(k).T, v, 16)


def metal_flash(q, k, v, scale):
    return weighed(scale * f16(q) @ f16(k).T, f16(v))


def metal_flash_on_bf16(q, k, v, scale):
    return weighed(scale * bf16(q) @ k.T, v, 8)


def scan_in_chunks(q, k, v, log_decay, gain, rounded, is_delta_rule, size=64):
    """Of one head. Every factor of a matrix product is `rounded`."""

    def times(a, b):
        return rounded(a) @ rounded(b)

    state, results = np.zeros((k.shape[1], v.shape[1])), []
    for first in range(0, len(q), size):
        own_q, own_k, own_v, steps, own_gain = (
            one[first : first + size] for one in (q, k, v, log_decay, gain)
        )
        since_start = np.cumsum(steps)[:, None]
        between = np.tril(np.exp(np.minimum(since_start - since_start.T, 0)))
        added = own_gain[:, None] * own_v
        if is_delta_rule:
            earlier = np.tril(own_gain[:, None] * times(own_k, own_k.T) * between, -1)
            added -= own_gain[:, None] * np.exp(since_start) * times(own_k, state)
            added = times(np.linalg.inv(np.eye(len(earlier)) + earlier), added)
        of_state = np.exp(since_start) * times(own_q, state)
        results.append(of_state + times(own_q @ own_k.T * between, added))
        kept = np.exp(since_start[-1] - since_start) * own_k
        state = np.exp(since_start[-1]) * state + times(kept.T, added)
    return np.concatenate(results)
