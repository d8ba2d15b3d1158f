"""The PyTorch ops that become steps directly. reference/programs has the steps' formulas.

Each rule takes the tape, the op's result and its arguments.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch

from lockstep.describing.known_values import NotKnown, evaluate
from lockstep.describing.views import View, fresh, scalar

SAME_IN_TORCH = (
    "abs ceil cos div eq erf exp expm1 floor ge gt le log log1p log2 logical_and logical_not "
    "logical_or logical_xor lt maximum minimum mul ne neg pow reciprocal relu remainder round "
    "rsqrt sigmoid sign silu sin sqrt tanh trunc where bitwise_and bitwise_or bitwise_xor"
).split()


@dataclass
class Product:
    """out[b, m, n] is the sum over k of left[b, m, k] * right[b, k, n], plus any bias[n]."""

    left: View
    right: View
    out: View
    bias: View | None


@dataclass
class Rows:
    """out[i..., j...] is table[ids[i...], j...]."""

    table: View
    ids: View
    out: View


def _map(op: str, tape: Any, result: Any, *inputs: Any) -> None:
    tape.map(op, tape.view(result), *map(tape.view, inputs))


def _copy(tape: Any, result: Any, source: Any) -> None:
    out, values = tape.view(result), tape.view(source)
    if out.buffer.dtype == "bool" and values.buffer.dtype != "bool":
        tape.map("ne", out, values, scalar(0))
    else:
        truncates = out.buffer.dtype == "integer" and values.buffer.holds_floats()
        tape.map("trunc" if truncates else "copy", out, values)


def _last(view: View, dim: int) -> View:
    return view.moved(dim, -1) if view.shape else view.inserted(0, 1)


def _along(op: str, tape: Any, result: Any, x: Any, dim: int, *_: Any) -> None:
    tape.add(op, _last(tape.view(result), dim), _last(tape.view(x), dim))


def _outer_factors(view: View, now: int) -> list[View]:
    """State-space layers write a matrix product as the sum of a far larger elementwise one, which
    need never be stored. Gives its two factors, if `view` is one."""
    step = view.buffer.only_write(now)
    if not (step and step.op == "mul" and view.buffer.dtype == "f32"):
        return []
    out, *factors = (one.with_axes(one.axes[:-1]) for one in (step.out, *step.inputs))
    unchanged = all(write.time < step.time for one in factors for write in one.buffer.writes)
    is_larger = all(one.buffer.size < view.buffer.size for one in factors)
    return factors if out == view and unchanged and is_larger else []


def _reduce(op: str, tape: Any, result: Any, x: Any, dims: Any = None, *_: Any) -> None:
    if not isinstance(dims, int | list):
        dims = []
    view, out = tape.view(x), tape.view(result)
    if not view.shape:
        tape.map("copy", out, view)
        return
    listed = [dims] if isinstance(dims, int) else dims or range(len(view.shape))
    chosen = sorted({dim % len(view.shape) for dim in listed}, reverse=True)
    for dim in chosen:
        shape = [*view.shape[:dim], 1, *view.shape[dim + 1 :]]
        part = fresh(shape, "f32")
        if dim == chosen[-1]:
            kept = iter(axis for axis in out.axes if axis[0] != 1)
            part = out.with_axes((1, 0) if size == 1 else next(kept) for size in shape)
        factors = _outer_factors(view, len(tape.steps)) if op == "sum" else []
        lanes = [_last(one, dim) for one in (part, *(factors or [view]))]
        tape.add("dot" if factors else op, *lanes)
        view = part


def _max(tape: Any, result: Any, x: Any) -> None:
    """LongRoPE asks for the last position of the forward call, which differs from step to step."""
    if x.numel() == tape.length and not x.is_floating_point():
        with suppress(NotKnown):
            values = evaluate(tape.view(x), len(tape.steps), tape.length)
            if values.flatten().tolist() == list(range(tape.length)):
                tape.map("last_position", tape.view(result))
                return
    _reduce("max", tape, result, x)


def _arange(tape: Any, result: Any, *arguments: Any) -> None:
    numbers = [x for x in arguments if isinstance(x, int | float) and not isinstance(x, bool)]
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    counted = fresh(result.shape, "integer")
    tape.add("range", counted)
    scaled = fresh(result.shape, "integer" if step == int(step) else "f32")
    tape.map("mul", scaled, counted, scalar(step))
    tape.map("add", tape.view(result), scaled, scalar(start))


def _product(tape: Any, result: Any, a: Any, b: Any, bias: Any = None) -> None:
    left, right, out = (
        view if len(view.shape) == 3 else view.inserted(0, 1)
        for view in map(tape.view, (a, b, result))
    )
    _, m, n = out.shape
    offset = None if bias is None else tape.view(bias)
    added = [] if offset is None else [offset.broadcast(out.shape).inserted(3, 1)]
    factors = left.inserted(2, n), right.moved(1, 2).inserted(1, m)
    tape.add("dot", out.inserted(3, 1), *factors, *added, note=Product(left, right, out, offset))


def _convolution(tape: Any, result: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> None:
    """Of one axis, without padding, and with a filter for each channel or one group of all."""
    stride, _, dilation, _, _, groups = settings
    out, source, filters = map(tape.view, (result, x, weight))
    (_, channels, length), (_, per_group, taps) = out.shape, filters.shape
    batch, across, along = source.axes
    lead = [batch, (groups, across[1] * per_group), (channels // groups, 0)]
    lead += [(length, along[1] * stride[0]), (per_group, across[1])]
    windows = source.with_axes([*lead, (taps, along[1] * dilation[0])])
    filters = filters.split(0, (groups, channels // groups)).inserted(2, length)
    sums = fresh([*windows.shape[:-1], 1], "f32")
    tape.add("dot", sums, windows, filters.broadcast(windows.shape))
    sums = sums.with_axes(sums.axes[:-1])
    tape.add("sum", out.split(1, (groups, channels // groups)).inserted(4, 1), sums)
    if bias is not None:
        tape.map("add", out, out, tape.view(bias).inserted(1, 1))


def _lanes(view: View, dim: int, shape: tuple[int, ...]) -> View:
    """For each index into `shape`, all of `view` along `dim`."""
    strides = [0 if axis == dim else stride for axis, stride in enumerate(view.strides)]
    return view.with_axes([*zip(shape, strides, strict=True), view.axes[dim]])


def _single(view: View) -> View:
    return view.inserted(len(view.shape), 1)


def _gather(tape: Any, result: Any, x: Any, dim: int, index: Any, *_: Any) -> None:
    ids = tape.view(index)
    lanes = _lanes(tape.view(x), dim % x.ndim, ids.shape)
    tape.add("take", _single(tape.view(result)), lanes, _single(ids))


def _select(tape: Any, result: Any, x: Any, dim: int, index: Any) -> None:
    """The axes of `index` take the place of `dim`."""
    table, ids, out, dim = tape.view(x), tape.view(index), tape.view(result), dim % x.ndim
    lanes = table.moved(dim, -1).inserted(dim, *ids.shape)
    after = lanes.shape[dim + len(ids.shape) : -1]
    spread = ids.inserted(len(ids.shape), *after).broadcast(lanes.shape[:-1])
    rows = Rows(table, ids, out) if dim == 0 and prod(after) > 1 else None
    tape.add("take", _single(out.broadcast(spread.shape)), lanes, _single(spread), note=rows)


def _index(tape: Any, result: Any, x: Any, indices: list[Any]) -> None:
    dim = next(dim for dim, index in enumerate(indices) if index is not None)
    _select(tape, result, x, dim, indices[dim])


def _scatter(
    op: str, tape: Any, result: Any, x: Any, dim: int, index: Any, source: Any, *reduce: Any
) -> Any:
    if reduce:
        return NotImplemented
    if result is not x:
        _copy(tape, result, x)
    ids, values = tape.view(index), tape.view(source)
    values = values.with_axes(zip(ids.shape, values.strides or [0] * index.ndim, strict=True))
    tape.add(op, _lanes(tape.view(result), dim % x.ndim, ids.shape), _single(ids), _single(values))


def _topk(tape: Any, result: Any, x: Any, count: int, dim: int, *settings: bool) -> None:
    largest, is_sorted = settings
    keys = tape.view(x)
    if not largest:
        keys = fresh(x.shape, keys.buffer.dtype)
        tape.map("neg", keys, tape.view(x))
    only_sorts = is_sorted and count == x.shape[dim]
    tape.add("top", _last(tape.view(result[1]), dim), _last(keys, dim), note=only_sorts)
    _gather(tape, result[0], x, dim, result[1])


def _search(tape: Any, result: Any, ordered: Any, values: Any, *settings: Any) -> Any:
    _, right, side, sorter = settings
    if sorter is not None:
        return NotImplemented
    out, lanes = tape.view(result), tape.view(ordered)
    lanes = lanes.inserted(ordered.ndim - 1, 1).broadcast([*out.shape, ordered.shape[-1]])
    op = "count_up_to" if right or side == "right" else "count_below"
    tape.add(op, _single(out), lanes, _single(tape.view(values)))


def _cat(tape: Any, result: Any, parts: list[Any], dim: int) -> None:
    out, start = tape.view(result), 0
    for part in parts:
        if part.numel() > 0:
            size = part.shape[dim]
            tape.map("copy", out.narrowed(dim % result.ndim, start, size), tape.view(part))
            start += size


def _stack(tape: Any, result: Any, parts: list[Any], dim: int) -> None:
    out = tape.view(result).moved(dim % result.ndim, 0)
    for index, part in enumerate(parts):
        tape.map("copy", out.narrowed(0, index, 1), tape.view(part))


def _from_argument(index: int) -> Callable[..., None]:
    return lambda tape, result, *arguments: _copy(tape, result, arguments[index])


def _filled(value: float) -> Callable[..., None]:
    return lambda tape, result, *_: _map("copy", tape, result, value)


def _first_arguments(op: str, count: int) -> Callable[..., None]:
    return lambda tape, result, *arguments: _map(op, tape, result, *arguments[:count])


def _gelu(tape: Any, result: Any, x: Any, approximate: str) -> None:
    _map("gelu_tanh" if approximate == "tanh" else "gelu", tape, result, x)


def _any_or_all(op: str, tape: Any, result: Any, x: Any, *dims: Any) -> None:
    truth = torch.empty_like(x, dtype=torch.bool)
    _copy(tape, truth, x)
    _reduce(op, tape, result, truth, *dims)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{op: partial(_map, op) for op in SAME_IN_TORCH},
    **{op: _first_arguments(op, 2) for op in ("add", "sub", "div")},
    "softplus": _first_arguments("softplus", 1),
    "gelu": _gelu,
    **dict.fromkeys(("_to_copy", "clone", "scalar_tensor", "lift_fresh_copy"), _from_argument(0)),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), _from_argument(1)),
    "new_full": _from_argument(2),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
    **dict.fromkeys(
        ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), lambda *_: None
    ),
    "arange": _arange,
    "cat": _cat,
    "stack": _stack,
    "sum": partial(_reduce, "sum"),
    "prod": partial(_reduce, "prod"),
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "max": _max,
    "min": partial(_reduce, "min"),
    "any": partial(_any_or_all, "max"),
    "all": partial(_any_or_all, "min"),
    "cumsum": partial(_along, "cumsum"),
    "_softmax": partial(_along, "softmax"),
    "mm": _product,
    "bmm": _product,
    "addmm": lambda tape, result, bias, a, b, *_: _product(tape, result, a, b, bias),
    "convolution": _convolution,
    "gather": _gather,
    "index": _index,
    "index_select": _select,
    "embedding": lambda tape, result, table, ids, *_: _select(tape, result, table, 0, ids),
    "scatter": partial(_scatter, "put"),
    "scatter_add": partial(_scatter, "put_add"),
    "topk": _topk,
    "searchsorted": _search,
}
