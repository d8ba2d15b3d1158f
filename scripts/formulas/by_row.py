"""Activations, norms, reductions and losses."""

from typing import Any

import torch
import torch.nn.functional as F

from scripts.formulas.case import Case, normal, rounded, summed_in_bf16

ROWS = (37, 300)


def rms_norm(x: Any, gain: Any, eps: float = 1e-5) -> Any:
    y = x.float()
    return (y * (y.square().mean(-1, True) + eps).rsqrt()).to(x.dtype) * gain


def layer_norm(x: Any, gain: Any, bias: Any, correction: int = 0, eps: float = 1e-5) -> Any:
    centred = x - x.mean(-1, True)
    return centred * (x.var(-1, keepdim=True, correction=correction) + eps).rsqrt() * gain + bias


def softmax(x: Any) -> Any:
    return x.softmax(-1)


def cross_entropy(x: Any, ids: Any) -> Any:
    return x.logsumexp(-1) - x.gather(-1, ids[:, None])[:, 0]


def rope(x: Any, base: float = 10000, first: int = 0, narrow: Any = torch.float32) -> Any:
    half = x.shape[-1] // 2
    places = torch.arange(first, first + x.shape[-2]).float()
    angles = rounded(places[:, None] * base ** -(torch.arange(half).float() / half), narrow)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def quantise(x: Any, rounding: Any = torch.round, top: float = 127) -> Any:
    scale = x.float().abs().amax(-1, True) / top
    return rounding(x.float() / scale).clamp(-127, 127).to(torch.int8), scale


def gradient_of(formula: Any) -> Any:
    return lambda grad, *inputs: torch.func.vjp(formula, *inputs)[1](grad)


def by_autograd(kernel: Any) -> Any:
    def backward(grad: Any, *inputs: Any) -> Any:
        leaves = [one.clone().requires_grad_() for one in inputs]
        return torch.autograd.grad(kernel(*leaves), leaves, grad)

    return backward


def _norm_inputs(vectors: int, scale: float = 0.05) -> Any:
    return lambda: (scale * torch.randn(ROWS), *(1 + torch.randn(vectors, ROWS[1]) / 4))


CASES = {
    "gelu": Case(
        F.gelu,
        normal(ROWS, scale=2),
        {
            "tanh form": lambda x: F.gelu(x, approximate="tanh"),
            "sigmoid form": lambda x: x * (1.702 * x).sigmoid(),
        },
        mlx=lambda mx, x: x * (1 + mx.erf(x / 2**0.5)) / 2,
    ),
    "swiglu": Case(
        lambda gate, up: gate * gate.sigmoid() * up,
        normal(ROWS, ROWS, scale=2),
        {
            "gate clamped at 7": lambda g, u: F.silu(g.clamp(max=7)) * u,
            "1% large": lambda g, u: F.silu(g) * u * 1.01,
        },
        fused=lambda g, u: F.silu(g) * u,
        mlx=lambda mx, g, u: g * mx.sigmoid(g) * u,
        triton="swiglu",
    ),
    "soft cap": Case(
        lambda x: 30 * (x / 30).tanh(),
        normal(ROWS, scale=8),
        {"cap 32": lambda x: 32 * (x / 32).tanh()},
        mlx=lambda mx, x: 30 * mx.tanh(x / 30),
    ),
    "softplus": Case(
        F.softplus,
        normal(ROWS, scale=3),
        {"linear from 3": lambda x: F.softplus(x, threshold=3)},
        mlx=lambda mx, x: mx.logaddexp(x, 0),
    ),
    "rms norm": Case(
        rms_norm,
        _norm_inputs(1, 0.02),
        {
            "epsilon 1e-6": lambda x, g: rms_norm(x, g, 1e-6),
            "sum in bf16": lambda x, g: (
                x * g * (summed_in_bf16(x.square().mT[..., None]) / ROWS[1] + 1e-5).rsqrt()
            ),
        },
        fused=lambda x, g: F.rms_norm(x, g.shape, g, 1e-5),
        mlx=lambda mx, x, g: mx.fast.rms_norm(x, g, 1e-5),
        triton="rms_norm",
    ),
    "layer norm": Case(
        layer_norm,
        _norm_inputs(2),
        {
            "n - 1": lambda x, g, b: layer_norm(x, g, b, correction=1),
            "no mean": lambda x, g, b: F.rms_norm(x, g.shape, g, 1e-5) + b,
        },
        fused=lambda x, g, b: F.layer_norm(x, g.shape, g, b),
        mlx=lambda mx, x, g, b: mx.fast.layer_norm(x, g, b, 1e-5),
    ),
    "group norm": Case(
        lambda x, g, b: F.group_norm(x, 4, g, b),
        normal((2, 16, 9, 9), (16,), (16,)),
        {"2 groups": lambda x, g, b: F.group_norm(x, 2, g, b)},
    ),
    "batch norm": Case(
        lambda x, m, v: F.batch_norm(x, m, v.abs() / 8),
        normal((4, 16, 9, 9), (16,), (16,)),
        {"epsilon 1e-3": lambda x, m, v: F.batch_norm(x, m, v.abs() / 8, eps=1e-3)},
    ),
    "unit length": Case(
        lambda x: x / x.norm(dim=-1, keepdim=True),
        normal(ROWS),
        {"tail of 12": lambda x: x / x[:, :-12].norm(dim=-1, keepdim=True)},
        fused=F.normalize,
        mlx=lambda mx, x: x / mx.linalg.norm(x, axis=-1, keepdims=True),
    ),
    "softmax": Case(
        softmax,
        normal(ROWS, scale=2),
        {
            "padded with zeros": lambda x: F.pad(x, (0, 20)).softmax(-1)[:, :-20],
            "sum in bf16": lambda x: x.exp() / summed_in_bf16(x.exp().mT[..., None]),
        },
        mlx=lambda mx, x: mx.softmax(x, -1, precise=True),
        triton="softmax",
    ),
    "masked log-softmax": Case(
        lambda x, mask: x.masked_fill(mask, -torch.inf).log_softmax(-1),
        lambda: (torch.randn(ROWS), torch.rand(ROWS) < 0.1),
        {"masked afterwards": lambda x, mask: x.log_softmax(-1).masked_fill(mask, -torch.inf)},
    ),
    "cross-entropy": Case(
        cross_entropy,
        lambda: (3 * torch.randn(37, 3000), torch.randint(3000, (37,))),
        {
            "smoothed by 1%": lambda x, ids: F.cross_entropy(
                x, ids, reduction="none", label_smoothing=0.01
            ),
            "tail of 56": lambda x, ids: (
                x[:, :-56].logsumexp(-1) - x.gather(-1, ids[:, None])[:, 0]
            ),
        },
        fused=lambda x, ids: F.cross_entropy(x, ids, reduction="none"),
        mlx=lambda mx, x, ids: mx.logsumexp(x, -1) - mx.take_along_axis(x, ids[:, None], -1)[:, 0],
    ),
    "sum": Case(
        lambda x: x.sum(-1),
        normal((64, 5000)),
        {
            "last term": lambda x: x[:, :-1].sum(-1),
            "blocks in bf16": lambda x: summed_in_bf16(one.sum(-1) for one in x.split(32, -1)),
        },
        mlx=lambda mx, x: x.astype(mx.float32).sum(-1).astype(x.dtype),
        triton="row_sum",
    ),
    "column mean": Case(
        lambda x: x.mean(0),
        lambda: (torch.rand(1000, 64),),
        {"over 1,024": lambda x: x.sum(0) / 1024},
    ),
    "variance": Case(
        lambda x: x.var(-1),
        normal((64, 50)),
        {"n for n - 1": lambda x: x.var(-1, correction=0)},
    ),
    "rope": Case(
        rope,
        normal((1, 2, 200, 32)),
        {
            "base 9,900": lambda x: rope(x, 9900),
            "angles in f16": lambda x: rope(x, narrow=torch.float16),
        },
        mlx=lambda mx, x: mx.fast.rope(x, 32, traditional=False, base=10000, scale=1, offset=0),
    ),
    "int8 levels": Case(
        quantise,
        normal(ROWS),
        {
            "cut off": lambda x: quantise(x, torch.trunc),
            "scale for 128": lambda x: quantise(x, top=128),
        },
    ),
    "layer norm's gradient": Case(
        gradient_of(layer_norm),
        lambda: (torch.randn(ROWS), *_norm_inputs(2, 1)()),
        {
            "constant mean": gradient_of(
                lambda x, g, b: (
                    (x - x.mean(-1, True).detach())
                    * (x.var(-1, keepdim=True, correction=0) + 1e-5).rsqrt()
                    * g
                    + b
                )
            )
        },
        # On a CPU, its 16-bit form sums the gradient of the bias in 16 bits, and rightly fails.
        fused=by_autograd(
            lambda x, g, b: F.layer_norm(x.float(), g.shape, g.float(), b.float()).to(x.dtype)
        ),
    ),
    "gelu's gradient": Case(
        gradient_of(F.gelu),
        normal(ROWS, ROWS, scale=2),
        {"tanh form": gradient_of(lambda x: F.gelu(x, approximate="tanh"))},
    ),
}
