"""Recognises softmax(scale * Q K' + mask) V among the steps, so that it can be one op whose memory
is not quadratic. Whatever differs from this form is left as steps."""

from dataclasses import dataclass, field
from math import gcd, prod
from typing import Any

import torch

from lockstep.describing.known_values import NotKnown, evaluate, evaluate_some
from lockstep.describing.primitives import Product
from lockstep.describing.views import CannotDescribe, Step, View, origin

_HIDES = -1e4  # the highest value that models put in place of a masked score
_MOST_WHOLE = 2100  # tokens
_VALUES_AT_ONCE = 1 << 20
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


def _distinct(view: View) -> View:
    """Without the repeats along the axes of stride 0."""
    return view.with_axes((size if stride else 1, stride) for size, stride in view.axes)


def _queries_to_try(length: int) -> Any:
    """All of a short sequence. A long one's mask is judged by its ends and a seeded sample."""
    if length <= _MOST_WHOLE:
        return torch.arange(length)
    sample = torch.randint(length, (64,), generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.arange(8), sample, torch.arange(length - 8, length)])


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
            factor = float(evaluate(_distinct(others[0]), link.step.time, length))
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

    def _values_of(self, view: View, step: Step, queries: Any) -> Any:
        """By query and key, unless it has no value for each pair."""
        view = _distinct(view)
        if prod(view.shape) != self.length**2:
            return evaluate(view, step.time, self.length).flatten()
        numbers = queries[:, None] * self.length + torch.arange(self.length)
        return evaluate_some(view, step.time, self.length, numbers)

    def _hidden_by(self, link: Link, queries: Any) -> Any:
        """Raises NotKnown if the step does more than hide keys."""
        sizes = {prod(_distinct(view).shape) for view in link.others()}
        if not sizes <= {1, self.length, self.length**2}:
            raise NotKnown
        values = [self._values_of(view, link.step, queries) for view in link.others()]
        hidden, is_plain = values[0] <= _HIDES, (values[0] <= _HIDES) | (values[0] == 0)
        if link.step.op == "maximum":
            hidden, is_plain = torch.tensor(False), hidden
        if link.step.op == "where":
            hidden, is_plain = (values[0] != 0) == (link.carried == 2), values[1] <= _HIDES
        if not is_plain.all() or (hidden.ndim < 2 and hidden.any()):
            raise NotKnown
        return hidden

    def _first_keys(self, links: list[Link], queries: Any) -> Any:
        """Raises NotKnown unless each query sees all the keys from its first one up to itself."""
        hidden = torch.zeros(len(queries), self.length, dtype=torch.bool)
        for link in links:
            hidden |= self._hidden_by(link, queries)
        keys = torch.arange(self.length)
        is_later = keys > queries[:, None]
        if (~hidden & is_later).any():
            raise CannotDescribe(NOT_CAUSAL)
        first = queries + 1 - (~hidden).sum(1)
        if not torch.equal(hidden, is_later | (keys < first[:, None])):
            raise NotKnown
        return first

    def _mask_of(self, links: list[Link]) -> dict[str, int] | None:
        queries = _queries_to_try(self.length)
        parts = queries.split(max(1, _VALUES_AT_ONCE // self.length))
        try:
            first = torch.cat([self._first_keys(links, part) for part in parts])
        except NotKnown:
            return None
        window, chunk = int((queries - first).max()) + 1, gcd(*first.tolist())
        if chunk == 0:
            return {}
        if torch.equal(first, (queries - window + 1).clamp(min=0)):
            return {"window": window}
        return {"chunk": chunk} if torch.equal(first, queries - queries % chunk) else None
