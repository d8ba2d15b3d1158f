"""Lets a kernel break ties as it likes, where it returns the places that a sort or top-k chose.

The rest of the formula goes on from the kernel's places. The places themselves are due as the
kernel gave them, unless their values are out of order by more than rounding explains.
"""

from dataclasses import replace
from math import inf
from typing import Any

import torch

from lockstep.describing.views import Buffer, Step, View, dense, fresh, origin
from lockstep.formulas.tape import FormulaTape


def _as_choice(given: Any, source: View, top: Step) -> Any:
    """In the layout of the step's result. None unless each lane names different places."""
    places = torch.zeros(source.buffer.size, dtype=torch.int64)
    places.as_strided(source.shape, source.strides, source.offset).copy_(
        given.reshape(source.shape)
    )
    lanes = places.as_strided(top.out.shape, top.out.strides, top.out.offset).sort().values
    is_in_range = lanes.min() >= 0 and lanes.max() < top.inputs[0].shape[-1]
    return places if is_in_range and (lanes.diff() > 0).all() else None


def _due_places(top: Step, theirs: View, order: str) -> View:
    """Makes `top` sort everything, and adds steps just after it."""
    scores, shape, time = top.inputs[0], theirs.shape, top.time

    def add(op: str, out: View, *inputs: View) -> View:
        nonlocal time
        time += 0.05
        views = [
            one if op == "take" and i == 1 else one.inserted(len(shape), 1)
            for i, one in enumerate((out, *inputs))
        ]
        out.buffer.writes.append(Step(op, views[0], tuple(views[1:]), time))
        return out

    top.out = fresh(scores.shape, "integer")
    top.out.buffer.writes.append(top)
    ours = top.out.narrowed(len(shape) - 1, 0, shape[-1])
    lanes = scores.inserted(len(shape) - 1, shape[-1])
    taken, due = (
        add("take", fresh(shape, scores.buffer.dtype), lanes, one) for one in (theirs, ours)
    )
    if order == "any":  # each must only be as good as the last
        due = due.narrowed(len(shape) - 1, shape[-1] - 1, 1).broadcast(shape)
    places = theirs
    for wrong in {"any": ["lt"], "stable": ["lt", "gt", "eq"]}.get(order, ["lt", "gt"]):
        out = replace(theirs, buffer=Buffer(theirs.buffer.size, "integer"))
        places = add("where", out, add(wrong, fresh(shape, "bool"), taken, due), ours, places)
    return places


def follow_choice(tape: FormulaTape, result: View, given: Any) -> View:
    """What is due for a result, of which the kernel has `given` its own."""
    source = origin(result, inf)[0]
    top = source.buffer.only_write()
    if not (top and top.op == "top" and source.is_whole()) or result.buffer.holds_floats():
        return result
    places = _as_choice(given, source, top)
    if places is None:
        return result
    chosen, theirs = source.buffer, top.out
    chosen.writes, chosen.stored = [], tape.store(places, "the kernel's choice").stored
    tape.stored[chosen] = places
    due = _due_places(top, theirs, tape.orders.get(top, "by value"))
    return _reshaped(replace(source, buffer=due.buffer), result.shape, len(tape.steps))


def _reshaped(view: View, shape: tuple[int, ...], time: float) -> View:
    copy = fresh(view.shape, view.buffer.dtype)
    out, values = (one.inserted(len(view.shape), 1) for one in (copy, view))
    copy.buffer.writes.append(Step("copy", out, (values,), time))
    return dense(copy.buffer, shape)
