"""Convolutions and pools, in terms of windows that slide over the last axes of a tensor."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch.nn.functional import pad

Sizes = list[int]  # one for each sliding axis, or one for all


def _for_each(sizes: Sizes, axes: int) -> Sizes:
    return list(sizes) * (axes // len(sizes))


def _padded(x: Any, before: Sizes, after: Sizes, value: float = 0) -> Any:
    sides = [size for pair in reversed(list(zip(before, after, strict=True))) for size in pair]
    return pad(x, sides, value=value) if any(sides) else x


def _windows(x: Any, taps: Sizes, stride: Sizes, dilation: Sizes) -> Any:
    """A view as [..., places..., taps...]."""
    first = x.ndim - len(taps)
    for axis, (size, step, gap) in enumerate(zip(taps, stride, dilation, strict=True)):
        x = x.unfold(first + axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x


def _spread(x: Any, stride: Sizes) -> Any:
    """With zeros between its values."""
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    spread[(..., *(slice(None, None, step) for step in stride))] = x
    return spread


def convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    *sizes, is_transposed, extra, groups = settings
    batch, taps, axes = x.shape[0], list(weight.shape[2:]), x.ndim - 2
    stride, before, dilation, extra = (_for_each(one, axes) for one in (*sizes, extra))
    after = before
    if is_transposed:  # the same as a convolution of the spread input with the mirrored filters
        x, stride = _spread(x, stride), [1] * axes
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(list(range(2, weight.ndim)))
        before = [(n - 1) * gap - cut for n, gap, cut in zip(taps, dilation, before, strict=True)]
        after = [size + more for size, more in zip(before, extra, strict=True)]
    windows = _windows(_padded(x, before, after), taps, stride, dilation)
    places = windows.shape[2 : 2 + axes]
    # Each place gets a row of all the values that it reads.
    rows = windows.unflatten(1, (groups, -1)).movedim(2, 2 + axes)
    rows = rows.reshape(batch, groups, prod(places), -1).transpose(0, 1).flatten(1, 2)
    y = rows @ weight.reshape(groups, -1, rows.shape[-1]).mT
    y = y.unflatten(1, (batch, -1)).permute(1, 0, 3, 2).reshape(batch, -1, *places)
    return (y if bias is None else y + bias.view(-1, *[1] * axes)).contiguous()


def _convolution_backward(grad: Any, x: Any, weight: Any, _bias: Any, *settings: Any) -> Any:
    *sizes, is_transposed, _, groups, wanted = settings
    if is_transposed:
        return NotImplemented
    axes, taps = x.ndim - 2, list(weight.shape[2:])
    stride, padding, dilation = (_for_each(one, axes) for one in sizes)
    padded = _padded(x, padding, padding)
    unread = [
        (size - (n - 1) * gap - 1) % step
        for size, n, gap, step in zip(padded.shape[2:], taps, dilation, stride, strict=True)
    ]
    of_x = convolution(grad, weight, None, stride, padding, dilation, True, unread, groups)
    windows = _windows(padded, taps, stride, dilation).flatten(2, 1 + axes).flatten(3)
    by_group = (one.unflatten(1, (groups, -1)) for one in (grad.flatten(2), windows))
    of_weight = torch.einsum("bgop,bgipt->goit", *by_group).reshape(weight.shape)
    results = (of_x, of_weight, grad.flatten(2).transpose(0, 1).flatten(1).sum(1))
    return tuple(one if is_wanted else None for one, is_wanted in zip(results, wanted, strict=True))


def _pooled(x: Any, outside: float, axes: int, settings: Any, rounds_up: bool) -> Any:
    """As [..., places..., the values of a window]."""
    taps, stride, padding, dilation = (_for_each(one or settings[0], axes) for one in settings)
    after = []
    for size, n, step, side, gap in zip(
        x.shape[-axes:], taps, stride, padding, dilation, strict=True
    ):
        reach = size + 2 * side - (n - 1) * gap - 1
        more = -reach % step if rounds_up else 0
        after.append(side + (more if reach + more < size + side else 0))
    return _windows(_padded(x, padding, after, outside), taps, stride, dilation).flatten(-axes)


def _max_pool(axes: int, x: Any, *settings: Any) -> Any:
    *sizes, rounds_up = settings
    places = torch.arange(prod(x.shape[-axes:])).view(x.shape[-axes:])
    values, winners = _pooled(x, -torch.inf, axes, sizes, rounds_up).max(-1, keepdim=True)
    places = _pooled(places, 0, axes, sizes, rounds_up).expand(*winners.shape[:-1], -1)
    return values.squeeze(-1), places.gather(-1, winners).squeeze(-1)


def _mean_pool(axes: int, x: Any, taps: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Any:
    rounds_up, counts_padding, divisor = rest
    sizes = (taps, stride, padding, [1])
    sums = _pooled(x, 0, axes, sizes, rounds_up).sum(-1)
    counted = torch.ones(x.shape[-axes:], dtype=torch.int64)
    if counts_padding:
        sides = _for_each(padding, axes)
        counted, sizes = _padded(counted, sides, sides, 1), (taps, stride, [0], [1])
    counts = _pooled(counted, 0, axes, sizes, rounds_up).sum(-1)
    return sums / (divisor or counts[tuple(slice(size) for size in sums.shape[-axes:])])


REWRITES: dict[str, Callable[..., Any]] = {
    "convolution_backward": _convolution_backward,
    **{f"max_pool{axes}d_with_indices": partial(_max_pool, axes) for axes in (2, 3)},
    **{f"avg_pool{axes}d": partial(_mean_pool, axes) for axes in (2, 3)},
}
