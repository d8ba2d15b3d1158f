"""Works out what follows from positions alone, such as masks. None of it reaches a graph as values:
it only decides the model's branches, and which keys its attention sees."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from lockstep.describing.views import Buffer, Step, View, dense, steps_behind

_DTYPES = {"bool": torch.bool, "integer": torch.int64, "f32": torch.float64}
_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "prod": torch.prod}


class NotKnown(Exception):
    """A weight goes into it."""


def _result(step: Step, inputs: list[Any]) -> Any:
    if step.op in ("copy", "site"):
        return inputs[0]
    if step.op == "range":
        return torch.arange(step.out.shape[-1])
    if step.op in _REDUCTIONS:
        return _REDUCTIONS[step.op](inputs[0], -1, True)
    if step.op == "cumsum":
        return inputs[0].cumsum(-1)
    if step.op == "take":
        return inputs[0].gather(-1, inputs[1].long().remainder(inputs[0].shape[-1]))
    if step.op == "top":
        return inputs[0].sort(descending=True, stable=True).indices[..., : step.out.shape[-1]]
    if step.op in ("count_below", "count_up_to"):
        return (torch.lt if step.op == "count_below" else torch.le)(*inputs).sum(-1, True)
    if step.op == "where":
        return torch.where(inputs[0] != 0, *inputs[1:])
    if step.op == "sub":
        return inputs[0] + inputs[1] * -1
    if step.op == "dot":
        return (inputs[0] * inputs[1]).sum(-1, True) + sum(inputs[2:])
    if step.op == "softmax" or not hasattr(torch, step.op):
        raise NotKnown
    return getattr(torch, step.op)(*inputs)


def evaluate(
    view: View,
    time: float,
    length: int,
    last_position: int | None = None,
    known: Mapping[Buffer, Any] | None = None,
) -> Any:
    """`known` has the tensors of any stored buffers that may go into it."""
    known = known or {}
    steps = steps_behind([view], time)
    last_readers = {one.buffer: step for step in steps for one in step.inputs}
    read = [buffer for buffer in (*last_readers, view.buffer) if buffer not in known]
    if any(buffer.stored or buffer.node for buffer in read):
        raise NotKnown
    memory: dict[Buffer, Any] = {}

    def tensor_of(one: View) -> Any:
        buffer = one.buffer
        if buffer not in memory:
            dtype = _DTYPES.get(buffer.dtype, torch.float64)
            memory[buffer] = torch.zeros(buffer.size, dtype=dtype)
            if buffer.values is not None:
                memory[buffer] = torch.tensor(buffer.values, dtype=dtype)
            if buffer in known:
                memory[buffer].copy_(known[buffer].flatten())
        return memory[buffer].as_strided(one.shape, one.strides, one.offset)

    for step in steps:
        out = tensor_of(step.out)
        if step.op == "tokens":  # some models look for padding or images among the ids
            out.fill_(step.note)
        elif step.updates:
            ids, values = map(tensor_of, step.inputs)
            flat, lanes = memory[step.out.buffer], step.out
            places = torch.arange(len(flat)).as_strided(lanes.shape, lanes.strides, lanes.offset)
            places = places.gather(-1, ids.long().remainder(lanes.shape[-1]))
            flat.index_put_((places,), values.to(flat.dtype), step.op == "put_add")
        elif step.op == "last_position":
            out.fill_(length - 1 if last_position is None else last_position)
        else:
            out.copy_(_result(step, [tensor_of(one) for one in step.inputs]))
        for one in step.inputs:
            is_done = last_readers[one.buffer] is step and one.buffer is not view.buffer
            if is_done and all(write.time < step.time for write in one.buffer.writes):
                memory.pop(one.buffer, None)
    return tensor_of(view)


def _places_in(view: View, numbers: Any) -> Any:
    """Where in the buffer those of the view's values lie, counted in its own order."""
    places = torch.full_like(numbers, view.offset)
    merged = view.merged()
    for axis, (size, stride) in enumerate(merged.axes):
        if stride:
            places += numbers // prod(merged.shape[axis + 1 :]) % size * stride
    return places


def evaluate_some(view: View, time: float, length: int, numbers: Any) -> Any:
    """Only those of its values. A whole mask would take quadratic memory."""
    buffer, places = view.buffer, _places_in(view, numbers)
    step = buffer.only_write(time) if buffer.size >= length**2 else None
    is_by_value = step and step.out.shape[-1] == 1 and all(x.shape[-1] == 1 for x in step.inputs)
    if not (step and is_by_value and step.inputs and step.out.is_in_order()):
        return evaluate(dense(buffer, [buffer.size]), time, length)[places]
    inputs = [evaluate_some(one, step.time, length, places)[..., None] for one in step.inputs]
    return _result(step, inputs)[..., 0].to(_DTYPES.get(buffer.dtype, torch.float64))
