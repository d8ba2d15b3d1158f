"""PyTorch ops in terms of simpler ones. A rule gives NotImplemented if its op is primitive as it
was called."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch.nn.functional import pad, softplus

from lockstep.describing import windows
from lockstep.describing.primitives import PRIMITIVES


def _with_alpha(op: Any, a: Any, b: Any, alpha: float) -> Any:
    return NotImplemented if alpha == 1 else op(a, b * alpha)


def _mul(a: Any, b: Any) -> Any:
    if not any(isinstance(x, torch.Tensor) and x.is_complex() for x in (a, b)):
        return NotImplemented
    a, b = (a, b) if a.is_complex() else (b, a)
    if not (isinstance(b, torch.Tensor) and b.is_complex()):
        factor = b.unsqueeze(-1) if isinstance(b, torch.Tensor) else b
        return torch.view_as_complex((torch.view_as_real(a) * factor).contiguous())
    (x, y), (u, v) = (torch.view_as_real(one).unbind(-1) for one in (a, b))
    return _complex(x * u - y * v, x * v + y * u)


def _complex(real: Any, imaginary: Any) -> Any:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _div(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode is None:
        return NotImplemented
    if not any(isinstance(one, torch.Tensor) for one in (a, b)):
        a = torch.tensor(a)
    return getattr(torch, mode)(a / b).to(torch.result_type(a, b))


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    for bound, op in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = op(x, bound if isinstance(bound, torch.Tensor) else x.new_full((), bound))
    return x


def _mean(x: Any, dims: Any = None, keep: bool = False, dtype: Any = None) -> Any:
    total = x.sum(dims if isinstance(dims, list) else None, keep, dtype=torch.float32)
    return (total / (x.numel() // total.numel())).to(dtype or x.dtype)


def _var(x: Any, dims: Any, correction: Any, keep: bool) -> Any:
    squares = (x.float() - x.float().mean(dims, True)).pow(2).sum(dims, keep)
    count = x.numel() // squares.numel() - (1 if correction is None else correction)
    return (squares / count).to(x.dtype)


def _vector_norm(x: Any, order: float, dims: Any, keep: bool, dtype: Any) -> Any:
    if abs(order) == torch.inf:
        extreme = torch.amax if order > 0 else torch.amin
        return extreme(x.abs(), dims or [], keep).to(dtype or x.dtype)
    if order == 0:
        return (x != 0).sum(dims, keep).to(dtype or x.dtype)
    return x.float().abs().pow(order).sum(dims, keep).pow(1 / order).to(dtype or x.dtype)


def _layer_norm(x: Any, shape: list[int], gain: Any, bias: Any, eps: float) -> Any:
    dims = list(range(-len(shape), 0))
    mean = x.float().mean(dims, True)
    centred = x.float() - mean
    scale = (centred.pow(2).mean(dims, True) + eps).rsqrt()
    y = centred * scale
    y = y if gain is None else y * gain
    return (y if bias is None else y + bias).to(x.dtype).contiguous(), mean, scale


def _group_norm(x: Any, gain: Any, bias: Any, *settings: Any) -> Any:
    batch, channels, _, groups, eps = settings
    grouped = x.reshape(batch, groups, -1)
    y, mean, scale = _layer_norm(grouped.float(), [grouped.shape[-1]], None, None, eps)
    y, mean, scale = y.view(batch, channels, -1), mean[..., 0], scale[..., 0]
    y = y if gain is None else y * gain[:, None]
    return (y if bias is None else y + bias[:, None]).view(x.shape).to(x.dtype), mean, scale


def _best(largest: bool, x: Any, dim: Any = None, keep: bool = False) -> Any:
    if dim is None:
        return NotImplemented
    values, index = x.topk(1, dim, largest)
    values = x.amax(dim, True) if largest else x.amin(dim, True)
    return (values, index) if keep else (values.squeeze(dim), index.squeeze(dim))


def _where_best(largest: bool, x: Any, dim: int | None, keep: bool) -> Any:
    return _best(largest, x.flatten() if dim is None else x, dim or 0, keep)[1]


def _pad(x: Any, sizes: list[int], value: float) -> Any:
    for dim, before, after in zip(range(-1, -99, -1), sizes[::2], sizes[1::2], strict=False):
        cut = max(-before, 0)
        x = x.narrow(dim, cut, x.shape[dim] - cut - max(-after, 0))
        shape = list(x.shape)
        sides = []
        for size in (before, after):
            shape[dim] = max(size, 0)
            sides.append(x.new_full(shape, value))
        x = torch.cat([sides[0], x, sides[1]], dim)
    return x


def _convolution(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    _, is_transposed, *_ = rest
    if x.ndim > 3 or is_transposed:
        return windows.convolution(x, weight, bias, stride, padding, *rest)
    if not any(padding):
        return NotImplemented
    return torch.convolution(pad(x, (padding[0],) * 2), weight, bias, stride, [0], *rest)


def _repeat(x: Any, times: list[int]) -> Any:
    shape = [1] * (len(times) - x.ndim) + list(x.shape)
    tiled = x.reshape([n for size in shape for n in (1, size)])
    tiled = tiled.expand([n for pair in zip(times, shape, strict=True) for n in pair])
    return tiled.clone(memory_format=torch.contiguous_format).view(
        [n * size for n, size in zip(times, shape, strict=True)]
    )


def _flip(x: Any, dims: list[int]) -> Any:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def _flattened(x: Any, indices: list[Any]) -> tuple[Any, Any, int]:
    """`x` with its indexed axes as one, the index into that, and where its axes go in a result."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    flat = sum(
        indices[dim].remainder(x.shape[dim]) * prod(x.shape[later] for later in dims[i + 1 :])
        for i, dim in enumerate(dims)
    )
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    together = x.movedim(dims, list(range(place, place + len(dims))))
    return together.flatten(place, place + len(dims) - 1), flat, place


def _without_masks(indices: list[Any]) -> list[Any]:
    def places(index: Any) -> Any:
        is_mask = index is not None and index.dtype == torch.bool
        return index.nonzero().unbind(1) if is_mask else [index]

    return [one for index in indices for one in places(index)]


def _index(x: Any, indices: list[Any]) -> Any:
    given = [index for index in indices if index is not None]
    if any(index.dtype == torch.bool for index in given):
        return torch.ops.aten.index(x, _without_masks(indices))
    if len(given) == 1:
        return NotImplemented
    joined, flat, place = _flattened(x, indices)
    return torch.ops.aten.index(joined, [None] * place + [flat])


def _index_put(x: Any, indices: list[Any], values: Any, accumulates: bool) -> Any:
    mask, is_alone = indices[-1], all(index is None for index in indices[:-1])
    if is_alone and mask.dtype == torch.bool and values.numel() == 1:
        mask = mask[(..., *[None] * (x.ndim - mask.ndim - len(indices) + 1))]
        return torch.where(mask, x + values if accumulates else values, x)
    places = torch.ops.aten.index(torch.arange(x.numel()).view(x.shape), indices)
    put = torch.scatter_add if accumulates else torch.scatter
    return put(x.flatten(), 0, places.flatten(), values.expand(places.shape).flatten()).view(
        x.shape
    )


def _solve_triangular(a: Any, b: Any, upper: bool, left: bool, unit_diagonal: bool) -> Any:
    if upper or not left:
        return NotImplemented
    x = b.clone(memory_format=torch.contiguous_format)
    for i in range(a.shape[-1]):
        if i > 0:
            x[..., i : i + 1, :].sub_(a[..., i : i + 1, :i] @ x[..., :i, :])
        if not unit_diagonal:
            x[..., i, :].div_(a[..., i, i : i + 1])
    return x


def _added_product(bias: Any, a: Any, b: Any, beta: float, alpha: float) -> Any:
    if a.ndim == 2 and bias.ndim == 1 and beta == alpha == 1:
        return NotImplemented
    return (a @ b) * alpha if beta == 0 else (a @ b) * alpha + bias * beta


def _logical(op: Any, *inputs: Any) -> Any:
    return op(*inputs) if inputs[0].dtype == torch.bool else NotImplemented


def _log_softmax(x: Any, dim: int, _half_to_float: bool) -> Any:
    shifted = x.float() - x.float().amax(dim, True)
    return (shifted - shifted.exp().sum(dim, True).log()).to(x.dtype)


def _keep_triangle(op: Any, x: Any, diagonal: int) -> Any:
    above = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    return torch.where(op(above, diagonal), x, x.new_zeros(()))


def _running_max(x: Any, dim: int) -> Any:
    lanes = x.movedim(dim, -1)
    places = torch.arange(lanes.shape[-1])
    so_far = torch.where(places <= places[:, None], lanes[..., None, :], lanes[..., None])
    best = so_far.amax(-1)
    latest = (((so_far == best[..., None]) & (places <= places[:, None])) * places).amax(-1)
    return best.movedim(-1, dim).contiguous(), latest.movedim(-1, dim).contiguous()


def _sort(named: dict[str, Any]) -> Any:
    x, dim = named["self"], named["dim"]
    return tuple(x.topk(x.shape[dim], dim, named["descending"]))


_REWRITES: dict[str, Callable[..., Any]] = {
    "add": partial(_with_alpha, torch.add),
    "sub": partial(_with_alpha, torch.sub),
    "rsub": lambda a, b, alpha: -(a * alpha) + b if alpha != 1 else -a + b,
    "mul": _mul,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "fmod": lambda a, b: a - b * _div(a, b, "trunc"),
    "polar": lambda size, angle: _complex(size * angle.cos(), size * angle.sin()),
    "complex": _complex,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "softplus": lambda x, beta, _: NotImplemented if beta == 1 else softplus(x * beta) / beta,
    "log_sigmoid_forward": lambda x: (-softplus(-x), x),
    "elu": lambda x, alpha, scale, inner: x.where(x > 0, alpha * (x * inner).expm1()) * scale,
    "leaky_relu": lambda x, slope: x.where(x > 0, x * slope),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == torch.inf,
    "bitwise_not": lambda x: torch.logical_not(x) if x.dtype == torch.bool else -x - 1,
    "bitwise_and": partial(_logical, torch.logical_and),
    "bitwise_or": partial(_logical, torch.logical_or),
    "mean": _mean,
    "var": _var,
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_log_softmax": _log_softmax,
    "max": partial(_best, True),
    "min": partial(_best, False),
    "cummax": _running_max,
    "argmax": partial(_where_best, True),
    "argmin": partial(_where_best, False),
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    **windows.REWRITES,
    "repeat": _repeat,
    "flip": _flip,
    "tril": partial(_keep_triangle, torch.le),
    "triu": partial(_keep_triangle, torch.ge),
    "index": _index,
    "index_put": _index_put,
    "_unsafe_index": lambda x, indices: torch.ops.aten.index(x, indices),
    "_unsafe_index_put": _index_put,
    "linalg_solve_triangular": _solve_triangular,
    "addmm": _added_product,
    "baddbmm": _added_product,
}


@cache
def _pytorchs_own() -> Any:
    return dict(torch._decomp.core_aten_decompositions().items())


def rewrite_of(op: Any, name: str, named: dict[str, Any]) -> Callable[[], Any] | None:
    if name == "sort":
        return partial(_sort, named)
    if name in _REWRITES:
        return partial(_REWRITES[name], *named.values())
    return None if name in PRIMITIVES else decomposed(_pytorchs_own().get(op), op, named)


def decomposed(rule: Any, op: Any, named: dict[str, Any]) -> Callable[[], Any] | None:
    """A call of one of PyTorch's own rules."""
    if rule is None:
        return None
    by_name = {one.name for one in op._schema.arguments if one.kwarg_only}
    positional = [value for key, value in named.items() if key not in by_name]
    return partial(rule, *positional, **{key: named[key] for key in by_name & named.keys()})
