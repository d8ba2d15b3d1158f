"""Ops that formulas use, in terms of simpler ones. These come before describing/rewrites.py."""

from collections.abc import Callable
from functools import partial
from math import log
from typing import Any

import torch

from lockstep.describing import windows


def _added_product(bias: Any, a: Any, b: Any, beta: float, alpha: float) -> Any:
    """A kernel may round the product before it adds the bias."""
    y = a @ b if alpha == 1 else (a @ b) * alpha
    return y if beta == 0 else y + (bias if beta == 1 else bias * beta)


def _scaled_product(a: Any, b: Any, of_a: Any, of_b: Any, bias: Any, *settings: Any) -> Any:
    _, dtype, _ = settings
    y = (a.float() @ b.float()) * of_a * of_b
    return (y if bias is None else y + bias).to(dtype or a.dtype)


def _scan(combine: Any, x: Any, dim: int, dtype: Any = None) -> Any:
    """Each round doubles the stretch that a value stands for."""
    y, reach = x.movedim(dim, -1), 1
    y = y.to(torch.promote_types(y.dtype, torch.float32)) if y.is_floating_point() else y.long()
    while reach < y.shape[-1]:
        y = torch.cat([y[..., :reach], combine(y[..., reach:], y[..., :-reach])], -1)
        reach *= 2
    dtype = dtype or (x.dtype if x.is_floating_point() else y.dtype)
    return y.movedim(-1, dim).to(dtype).contiguous()


def _log_add_exp(a: Any, b: Any) -> Any:
    highest = torch.maximum(a, b)
    return torch.where(highest.isinf(), highest, highest + (-(a - b).abs()).exp().log1p())


def _ranked(x: Any, rank: int, dim: int, keep: bool) -> Any:
    """The value with that many before it, and its place."""
    chosen = (one.narrow(dim, rank, 1) for one in x.sort(dim))
    return tuple(one if keep else one.squeeze(dim) for one in chosen)


def _median(x: Any, dim: int | None = None, keep: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    return _ranked(x, (x.shape[dim] - 1) // 2, dim, keep)


def _running_min(x: Any, dim: int) -> Any:
    values, places = (-x).cummax(dim)
    return -values, places


def _shifted_left(x: Any, bits: Any) -> Any:
    return (x.long() * 2**bits).to(torch.result_type(x, bits))


def _shifted_right(x: Any, bits: Any) -> Any:
    return (x.long() // 2**bits).to(torch.result_type(x, bits))


def _round(x: Any, decimals: int | None = None) -> Any:
    return NotImplemented if decimals is None else (x * 10**decimals).round() / 10**decimals


def _variance_and_mean(x: Any, dims: Any, correction: Any, keep: bool) -> Any:
    return x.var(dims, correction=correction, keepdim=keep), x.mean(dims, keep)


def _batch_norm(x: Any, gain: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    is_training, _, eps = settings
    if is_training:
        variance, mean = _variance_and_mean(x, [0, *range(2, x.ndim)], 0, False)
    scale = (variance + eps).rsqrt()
    y = (x.movedim(1, -1) - mean) * scale
    y = y if gain is None else y * gain
    return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype).contiguous(), mean, scale


def _scatter_reduce(x: Any, dim: int, index: Any, values: Any, how: str, keeps_own: bool) -> Any:
    if how != "sum" and not (how == "mean" and x.is_floating_point()):
        return NotImplemented
    sums = (x if keeps_own else x.scatter(dim, index, 0)).scatter_add(dim, index, values)
    counts = torch.full_like(x, keeps_own, dtype=torch.int64).scatter_add(
        dim, index, torch.ones_like(index)
    )
    return sums if how == "sum" else sums / counts.clamp(min=1)


def _masked_scatter(x: Any, mask: Any, values: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return (
        torch.where(mask, values.flatten()[places].view(x.shape), x)
        if values.numel()
        else x.clone()
    )


def _weight_norm(direction: Any, length: Any, dim: int) -> Any:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    norms = torch.linalg.vector_norm(direction, 2, others, True)
    return direction * (length / norms), norms


REWRITES: dict[str, Callable[..., Any]] = {
    "addmm": _added_product,
    "baddbmm": _added_product,
    "addmv": _added_product,
    "mv": lambda a, x: (a @ x[:, None])[:, 0],
    "dot": lambda a, b: (a[None] @ b[:, None])[0, 0],
    "_int_mm": lambda a, b: a.int() @ b.int(),
    "_scaled_mm": _scaled_product,
    "convolution": windows.convolution,
    "native_batch_norm": _batch_norm,
    "scatter_reduce": _scatter_reduce,
    "bucketize": lambda x, bounds, short, right: torch.searchsorted(
        bounds, x, out_int32=short, right=right
    ),
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "masked_scatter": _masked_scatter,
    "fmax": lambda a, b: torch.where(b.isnan() | (a > b), a, b),
    "fmin": lambda a, b: torch.where(b.isnan() | (a < b), a, b),
    "_weight_norm_interface": _weight_norm,
    "var_mean": _variance_and_mean,
    "cumprod": partial(_scan, torch.mul),
    "logcumsumexp": partial(_scan, _log_add_exp),
    "logaddexp": _log_add_exp,
    "cummin": _running_min,
    "kthvalue": lambda x, k, dim, keep: _ranked(x, k - 1, dim, keep),
    "median": _median,
    "aminmax": lambda x, dim, keep: (x.amin(dim, keep), x.amax(dim, keep)),
    "round": _round,
    "exp2": lambda x: (x * log(2)).exp(),
    "log10": lambda x: x.log() / log(10),
    "erfc": lambda x: 1 - x.erf(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), _shifted_left),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _shifted_right),
}
