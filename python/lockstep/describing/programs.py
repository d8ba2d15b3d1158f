"""Writes the steps behind one node as a program."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

from lockstep.describing.views import Buffer, Step, View, fresh, steps_behind
from lockstep.describing.weights import Weights


@dataclass
class Program:
    text: dict[str, Any]
    inputs: list[Any]  # nodes
    weights: list[int]


def _with_fewest_axes(views: list[View], is_map: bool) -> list[View]:
    """Joins the axes that every view goes through in one stride. A map needs no lanes of its own,
    so its innermost axis becomes the lane."""
    axes = [
        (size, [view.strides[index] for view in views])
        for index, size in enumerate(views[0].shape[:-1])
        if size > 1
    ]
    joined: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: -axis[1][0]) if is_map else axes:
        if joined and joined[-1][1] == [size * stride for stride in strides]:
            size *= joined.pop()[0]
        joined.append((size, strides))
    return [
        view.with_axes(
            [(size, strides[i]) for size, strides in joined]
            + ([] if is_map and joined else view.axes[-1:])
        )
        for i, view in enumerate(views)
    ]


class ProgramWriter:
    def __init__(self, tokens_dropped: int, weights: Weights) -> None:
        self.tokens_dropped = tokens_dropped
        self.all_weights = weights
        self.indices: dict[Any, int] = {}
        self.program = Program({"buffers": [], "steps": []}, [], [])

    def index_of(self, buffer: Buffer) -> int:
        key = buffer if buffer.values is None else (buffer.values, buffer.dtype)
        if key in self.indices:
            return self.indices[key]
        size = buffer.size // self.tokens_dropped if buffer.token_stride else buffer.size
        entry: dict[str, Any] = {"size": size, "dtype": buffer.dtype.replace("bool", "integer")}
        if buffer.values is not None:
            entry["values"] = [x if isfinite(x) else str(x) for x in buffer.values]
        elif buffer.node:
            entry["input"] = len(self.program.inputs)
            self.program.inputs.append(buffer.node)
        elif self.all_weights.holds(buffer):
            entry["dtype"] = "engine" if self.all_weights.is_rounded(buffer) else entry["dtype"]
            entry["weight"] = len(self.program.weights)
            self.program.weights.append(self.all_weights.index_of(buffer))
        self.program.text["buffers"].append(entry)
        return self.indices.setdefault(key, len(self.indices))

    def add(self, op: str, *views: View) -> None:
        is_map = all(view.shape[-1] == 1 for view in views) and op not in _ALONG_LANES
        operands = _with_fewest_axes(list(views), is_map)
        self.program.text["steps"].append(
            {
                "op": op,
                "shape": operands[0].shape[:-1],
                "views": [
                    [self.index_of(view.buffer), view.offset, view.shape[-1], *view.strides]
                    for view in operands
                ],
            }
        )


_ALONG_LANES = {
    *("sum", "prod", "max", "min", "cumsum", "softmax", "dot", "top", "range"),
    *("take", "put", "put_add", "count_below", "count_up_to"),
}


def program_for(
    last: Step, length: int, weights: Weights, given: Callable[[str], Buffer]
) -> Program | Step:
    """The program whose result `last` writes, or an unknown step that it would need."""
    steps = [*steps_behind(last.inputs, last.time, weights.holds), last]
    if unknown := next((step for step in steps if step.op == "unknown"), None):
        return unknown
    for step in steps:
        if any(view.buffer.is_blank() for view in step.inputs):
            return replace(step, op="unknown", note="a tensor that is never given values")
    rows = [step.for_one_row for step in steps if step.for_one_row]
    by_row = len(rows) == len(steps)
    writer = ProgramWriter(length if by_row else 1, weights)
    writer.index_of(last.out.buffer)
    writer.program.text["length"] = 0 if by_row else length
    for step in rows if by_row else steps:
        inputs = list(step.inputs)
        if step.op in ("position", "last_position"):
            source = given(step.op + "s")
            writer.add("copy", step.out, View(source, (), ()).broadcast(step.out.shape))
            continue
        for index, stride in step.note.items() if isinstance(step.note, dict) else ():
            table = inputs[index - 1]
            own = replace(table, shape=tuple(n if s else 1 for n, s in table.axes))
            part = fresh(own.shape, table.buffer.dtype)
            position = View(given("positions"), (), ()).broadcast([*own.shape, 1])
            lanes = own.with_axes([*own.axes, (length, stride)])
            writer.add("take", part.inserted(len(own.shape), 1), lanes, position)
            inputs[index - 1] = part.broadcast(table.shape)
        writer.add(step.op, step.out, *inputs)
    return writer.program
