"""Recognises softmax(scale * Q K' + mask) V among the steps, so that it can be one op whose memory
is not quadratic. Whatever differs from this form is left as steps."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from lockstep.describing.known_values import NotKnown, evaluate
from lockstep.describing.primitives import Product
from lockstep.describing.views import CannotDescribe, Step, View, origin

_HIDES = -1e4  # the highest value that models put in place of a masked score
# The program knows such a model by these words.
BY_CALLS = "so it can be judged only by a dump of its calls"
NOT_CAUSAL = f"its attention sees later tokens, {BY_CALLS}"


@dataclass
class Scaling:
    """cap * tanh(scale * x / cap), or scale * x without a cap."""

    scale: float = 1
    cap: float = 0


@dataclass
class Attention:
    product: Step  # of Q and K
    scaling: Scaling
    sinks: View | None = None
    mask: dict[str, int] = field(default_factory=dict)


@dataclass
class Link:
    """A step that changes each value by itself, and which of its inputs carries them."""

    step: Step
    carried: int

    def others(self) -> list[View]:
        return [view for index, view in enumerate(self.step.inputs) if index != self.carried]


def _known(view: View, step: Step, length: int) -> Any:
    """Without the repeats along the axes of stride 0."""
    distinct = view.with_axes((size if stride else 1, stride) for size, stride in view.axes)
    return evaluate(distinct, step.time, length)


def _is_constant(view: View) -> bool:
    return not any(stride for size, stride in view.axes if size > 1)


def links_behind(view: View, time: float) -> tuple[list[Link], View, float]:
    """The steps that made `view` value by value, from first to last, and what they started from."""
    links: list[Link] = []
    while True:
        view, time = origin(view, time)
        step = view.buffer.only_write(time)
        if not (step and view.is_in_order() and step.out.is_in_order()):
            return links, view, time
        if step.op not in ("mul", "div", "tanh", "add", "sub", "where", "maximum"):
            return links, view, time
        whole = [i for i, one in enumerate(step.inputs) if one.is_in_order() and _is_computed(one)]
        if len(whole) != 1:
            return links, view, time
        links.insert(0, Link(step, whole[0]))
        view, time = step.inputs[whole[0]], step.time


def _is_computed(view: View) -> bool:
    """Whether a product goes into it, as none does into a mask."""
    pending, seen = [view.buffer], set()
    while pending:
        buffer = pending.pop()
        if buffer.node or any(step.op == "dot" for step in buffer.writes):
            return True
        seen.add(buffer)
        pending += {one.buffer for step in buffer.writes for one in step.inputs} - seen
    return False


def scaling_of(links: list[Link], length: int) -> Scaling | None:
    inner, outer = 1.0, None  # the factors before and after a tanh
    for link in links:
        op, others = link.step.op, link.others()
        if op == "tanh" and outer is None:
            outer = 1.0
            continue
        if op not in ("mul", "div") or not _is_constant(others[0]):
            return None
        try:
            factor = float(_known(others[0], link.step, length))
        except NotKnown:
            return None
        if factor <= 0 or (op == "div" and link.carried == 1):
            return None
        factor = factor if op == "mul" else 1 / factor
        inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
    return Scaling(inner) if outer is None else Scaling(inner * outer, outer)


def _subtracts_its_maximum(link: Link) -> bool:
    if link.step.op != "sub" or link.carried != 0:
        return False
    scores, highest = link.step.inputs
    step = highest.buffer.only_write(link.step.time)
    return bool(step and step.op == "max" and step.inputs[0].buffer is scores.buffer)


class AttentionFinder:
    def __init__(self, length: int) -> None:
        self.length = length
        self._masks: dict[Any, dict[str, int] | None] = {}  # layers share them

    def ending_in(self, last: Step) -> Attention | None:
        """`last` may be the product of the probabilities with V."""
        heads, queries, keys = last.note.left.shape
        probs, time = origin(last.note.left, last.time)
        softmax = probs.buffer.only_write(time)
        if not (queries == keys == self.length and softmax and softmax.op == "softmax"):
            return None
        width = softmax.out.shape[-1]
        rows = View(probs.buffer, (heads * queries, keys), (width, 1))
        if probs.merged() != rows.merged() or not softmax.out.is_in_order():
            return None
        links, scores, time = links_behind(softmax.inputs[0], softmax.time)
        links = [link for link in links if not _subtracts_its_maximum(link)]
        sinks = None
        if width > keys:
            parts = scores.buffer.writes_before(time)
            if links or width != keys + 1 or [part.op for part in parts] != ["copy", "copy"]:
                return None
            column = origin(parts[1].inputs[0], parts[1].time)[0].merged()
            if not scores.is_in_order() or column.axes[-1:] != [(queries, 0)]:
                return None
            sinks = column.with_axes(column.axes[:-1])
            links, scores, time = links_behind(parts[0].inputs[0], parts[0].time)
        product = scores.buffer.only_write(time)
        if not (product and isinstance(product.note, Product) and scores.is_in_order()):
            return None
        if product.note.out.shape != (heads, queries, keys) or product.note.bias:
            return None
        masking = [link for link in links if link.step.op in ("add", "where", "maximum")]
        after_mask = links[links.index(masking[0]) :] if masking else []
        if any(link.step.op == "tanh" for link in after_mask):
            return None
        if sinks and prod(sinks.shape) != heads:
            return None
        scaling = scaling_of([link for link in links if link not in masking], self.length)
        key = tuple((link.step.op, link.carried, *link.others()) for link in masking)
        if key not in self._masks:
            self._masks[key] = self._mask_of(masking)
        mask = self._masks[key]
        return Attention(product, scaling, sinks, mask) if scaling and mask is not None else None

    def _hidden_by(self, link: Link) -> Any:
        """By query and key. Raises NotKnown if the step does more than hide keys."""
        values = [_known(view, link.step, self.length) for view in link.others()]
        hidden, is_plain = values[0] <= _HIDES, (values[0] <= _HIDES) | (values[0] == 0)
        if link.step.op == "maximum":
            hidden, is_plain = torch.tensor(False), hidden
        if link.step.op == "where":
            hidden, is_plain = (values[0] != 0) == (link.carried == 2), values[1] <= _HIDES
        if not is_plain.all() or hidden.numel() not in (1, self.length, self.length**2):
            raise NotKnown
        if hidden.numel() < self.length**2:
            if hidden.any():
                raise NotKnown
            return False
        return hidden.reshape(self.length, self.length)

    def _mask_of(self, links: list[Link]) -> dict[str, int] | None:
        hidden = torch.zeros(self.length, self.length, dtype=torch.bool)
        try:
            for link in links:
                hidden |= self._hidden_by(link)
        except NotKnown:
            return None
        keys = torch.arange(self.length)
        queries = keys[:, None]
        if (~hidden & (keys > queries)).any():
            raise CannotDescribe(NOT_CAUSAL)
        most = int((~hidden).sum(1).max())
        forms = [
            ({}, 0),
            ({"window": most}, queries - most + 1),
            ({"chunk": most}, queries - queries % max(most, 1)),
        ]
        for mask, first in forms:
            if torch.equal(hidden, (keys > queries) | (keys < first)):
                return mask
        return None
