"""What a traced model is made of: flat buffers, strided views of them, and steps between views."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any


class CannotDescribe(Exception):
    """Its message is one line for the user."""


@dataclass(eq=False)
class Buffer:
    size: int
    dtype: str  # "bool", or one that a graph file has
    writes: list[Step] = field(default_factory=list)
    # A buffer with one of these three is never written.
    stored: tuple[str, tuple[int, ...]] | None = None  # a checkpoint's tensor: name and shape
    values: tuple[float, ...] | None = None
    node: Any = None
    # Its layout is [anything, tokens, token_stride], if it has a share for each token.
    token_stride: int | None = None
    mixes_tokens: bool = False

    def writes_before(self, time: float) -> list[Step]:
        """Those whose results are still there."""
        earlier = [step for step in self.writes if step.time < time]
        whole = [i for i, step in enumerate(earlier) if step.out.is_whole() and not step.updates]
        return earlier[max(whole, default=0) :]

    def holds_floats(self) -> bool:
        return self.dtype not in ("integer", "bool")

    def is_blank(self) -> bool:
        return not (self.writes or self.stored or self.values or self.node)

    def only_write(self, time: float = inf) -> Step | None:
        writes = self.writes_before(time)
        return writes[0] if len(writes) == 1 and writes[0].out.is_whole() else None


Axis = tuple[int, int]  # size and stride


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def axes(self) -> list[Axis]:
        return list(zip(self.shape, self.strides, strict=True))

    def with_axes(self, axes: Iterable[Axis]) -> View:
        listed = list(axes)
        return replace(self, shape=tuple(a[0] for a in listed), strides=tuple(a[1] for a in listed))

    def broadcast(self, shape: Sequence[int]) -> View:
        axes = [(1, 0)] * (len(shape) - len(self.shape)) + self.axes
        return self.with_axes(
            (wanted, stride if size > 1 else 0)
            for wanted, (size, stride) in zip(shape, axes, strict=True)
        )

    def inserted(self, index: int, *sizes: int) -> View:
        """With new axes, along which it repeats."""
        return self.with_axes(self.axes[:index] + [(size, 0) for size in sizes] + self.axes[index:])

    def moved(self, source: int, target: int) -> View:
        axes = self.axes
        axes.insert(target % len(axes), axes.pop(source))
        return self.with_axes(axes)

    def split(self, index: int, sizes: Sequence[int]) -> View:
        parts = [(n, self.strides[index] * prod(sizes[i + 1 :])) for i, n in enumerate(sizes)]
        return self.with_axes(self.axes[:index] + parts + self.axes[index + 1 :])

    def narrowed(self, index: int, start: int, size: int) -> View:
        axes = self.axes
        axes[index] = (size, self.strides[index])
        return replace(self.with_axes(axes), offset=self.offset + start * self.strides[index])

    def merged(self) -> View:
        """The same values in the same order, with as few axes as possible."""
        axes: list[Axis] = []
        for size, stride in self.axes:
            if axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            elif size > 1:
                axes.append((size, stride))
        return self.with_axes(axes)

    def is_in_order(self) -> bool:
        """Whether it lists its buffer from the first value to the last."""
        return self.merged() == dense(self.buffer, [self.buffer.size]).merged()

    def is_whole(self) -> bool:
        return self.with_axes(sorted(self.axes, key=lambda axis: -axis[1])).is_in_order()


def dense(buffer: Buffer, shape: Sequence[int]) -> View:
    return View(buffer, (buffer.size,), (1,)).split(0, shape)


def fresh(shape: Sequence[int], dtype: str) -> View:
    return dense(Buffer(prod(shape), dtype), shape)


def scalar(value: float) -> View:
    return View(Buffer(1, "f32", values=(float(value),)), (), ())


@dataclass(eq=False)
class Step:
    """One primitive, applied along the last axis. All views agree in the axes before it."""

    op: str
    out: View
    inputs: tuple[View, ...]
    time: float = 0
    note: Any = None  # what the op stood for: a site, a matrix product, an unknown op's name
    for_one_row: Step | None = None  # if it treats each token alone

    @property
    def updates(self) -> bool:
        return self.op in ("put", "put_add")


def _through_copy(view: View, copy: Step) -> View | None:
    """The values that `view` shows, as a view of what they were copied from."""
    source = copy.inputs[0]
    # Of the copy's axes: size, stride in the copy, and stride in the source.
    digits = [(*axis, old) for axis, old in zip(copy.out.axes, source.strides, strict=True)]
    digits = [digit for digit in digits if digit[0] > 1]
    reach = [view.offset // stride % size for size, stride, _ in digits]
    offset = source.offset + sum(at * digit[2] for at, digit in zip(reach, digits, strict=True))
    axes: list[Axis] = []
    for size, stride in view.axes:
        pieces = [] if stride and size > 1 else [(size, 0)]
        while stride and size > 1:
            index = next(i for i, (n, unit, _) in enumerate(digits) if unit <= stride < unit * n)
            extent, unit, old = digits[index]
            count = size if (size - 1) * stride < extent * unit else extent * unit // stride
            reach[index] += (count - 1) * stride // unit
            if stride % unit or count == 1 or size % count or reach[index] >= extent:
                return None
            pieces.insert(0, (count, stride // unit * old))
            size, stride = size // count, stride * count
        axes += source.with_axes(pieces).merged().axes or [(1, 0)]
    return replace(source.with_axes(axes), offset=offset)


def origin(view: View, time: float, may_round: bool = True) -> tuple[View, float]:
    """Follows copies back. Gives the same values in the same order, perhaps with axes split, and
    the time at which that view held them."""
    while (copy := view.buffer.only_write(time)) and copy.op == "copy":
        rounds = view.buffer.dtype == "engine" and copy.inputs[0].buffer.dtype == "f32"
        source = _through_copy(view, copy)
        if source is None or (rounds and not may_round):
            break
        view, time = source, copy.time
    return view, time


def steps_behind(
    views: Iterable[View], time: float, is_given: Callable[[Buffer], bool] = lambda _: False
) -> list[Step]:
    """The steps that give these views their values at `time`, in order, from the given buffers."""
    found: set[Step] = set()
    pending = [(view.buffer, time) for view in views]
    while pending:
        buffer, before = pending.pop()
        for step in () if is_given(buffer) else set(buffer.writes_before(before)) - found:
            found.add(step)
            pending += [(view.buffer, step.time) for view in step.inputs]
    return sorted(found, key=lambda step: step.time)
