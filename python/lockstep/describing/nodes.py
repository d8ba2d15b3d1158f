"""Cuts the steps into nodes: at each site, and round the ops that the reference has whole."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from lockstep.describing.attention import Attention, AttentionFinder, links_behind, scaling_of
from lockstep.describing.primitives import Product, Rows
from lockstep.describing.programs import Program, program_for
from lockstep.describing.rows import Split, find_tokens, follow_tokens, tokens_first
from lockstep.describing.views import Buffer, CannotDescribe, Step, View, dense, fresh, origin
from lockstep.describing.weights import Weights


@dataclass
class Site:
    name: str
    layer: int | None
    module: str | None


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Node]
    shape: tuple[int, ...]  # of a row
    buffer: Buffer
    layer: int | None
    settings: dict[str, Any]
    site: Site | None = None
    role: str | None = None
    weights: dict[str, View] = field(default_factory=dict)


class NodeCutter:
    """Takes the steps in order. One that a node stands for becomes a copy of that node."""

    def __init__(self, length: int, steps: list[Step]) -> None:
        self.length = length
        self.nodes: list[Node] = []
        self.weights = Weights()
        self.layer: int | None = None
        self._given: dict[str, Node] = {}
        self._attention = AttentionFinder(length)
        self._readers: dict[Buffer, list[Step]] = {}
        for step in steps:
            for view in step.inputs:
                self._readers.setdefault(view.buffer, []).append(step)

    def take(self, step: Step) -> None:
        if step.op == "tokens":
            self._stand_in(step, step.out, self.given("tokens"))
        elif step.op == "site":
            self._cut_site(step)
        elif isinstance(step.note, Product):
            self._cut_product(step)
        elif isinstance(step.note, Rows) and self.weights.holds(step.note.table.buffer):
            self._cut_lookup(step)
        elif step.op == "top" and not step.note:
            self._cut_choice(step)
        elif step.op == "take":
            self._cut_chosen_scores(step)
        follow_tokens(step, self.length)

    def given(self, what: str) -> Node:
        if what not in self._given:
            self._given[what] = self._add("given", [], (1,), "integer", what=what)
        return self._given[what]

    def _add(self, op: str, inputs: list[Node], shape: Any, dtype: str, **settings: Any) -> Node:
        buffer = Buffer(self.length * prod(shape), dtype, token_stride=prod(shape))
        buffer.node = Node(op, inputs, tuple(shape), buffer, self.layer, settings)
        self.nodes.append(buffer.node)
        return self.nodes[-1]

    def _stand_in(self, step: Step, rows: View, node: Node) -> None:
        rows = rows.inserted(len(rows.shape), 1)
        step.op, step.note = "copy", None
        step.out, step.inputs = rows, (dense(node.buffer, rows.shape),)

    def _node_holding(self, rows: View, time: float, may_round: bool = True) -> Node | None:
        source = origin(rows, time, may_round)[0]
        return source.buffer.node if source.is_in_order() else None

    def _node_for(self, rows: View, time: float) -> Node:
        return self._node_holding(rows, time) or self._program_node(rows, time)

    def _program_node(self, rows: View, time: float) -> Node:
        source = rows.inserted(len(rows.shape), 1)
        last = Step("copy", fresh(source.shape, rows.buffer.dtype), (source,), time - 0.5)
        last.out.buffer.writes.append(last)
        follow_tokens(last, self.length)
        made = program_for(last, self.length, self.weights, lambda what: self.given(what).buffer)
        shape, dtype = rows.shape[1:], rows.buffer.dtype
        if isinstance(made, Program):
            settings = {"program": made.text, "weights": made.weights}
            return self._add("program", made.inputs, shape, dtype, **settings)
        if isinstance(made.note, CannotDescribe):
            return self._add("missing", [], shape, dtype, error=made.note)
        return self._add("unknown", [], shape, dtype, name=made.note)

    def _rows_of(self, views: list[View], axes: int) -> list[View] | None:
        """With the tokens first, if they go by in just one of the first `axes` axes."""
        carriers = [view for view in views if not view.buffer.mixes_tokens]
        plain = [replace(view, buffer=Buffer(0, "f32")) for view in views]
        split: Split | None = find_tokens(carriers + plain, self.length, axes)
        rows = [tokens_first(view, split) for view in views] if split else []
        if not rows or any(size % self.length == 0 for view in rows for size in view.shape[1:]):
            return None
        return rows

    def _cut_site(self, step: Step) -> None:
        site: Site = step.note
        self.layer = site.layer
        step.op, step.note = "copy", None
        source, axes = step.inputs[0], len(step.out.shape)
        if source.shape.count(self.length) != 1 or self.weights.holds(source.buffer):
            return
        rows, out = self._rows_of([source, step.out], axes) or (None, None)
        if not (rows and out):
            return
        node = self._head(rows, step.time) if site.name == "logits" else None
        node = node or self._node_holding(rows, step.time, may_round=False)
        if node is None or node.site or node.op == "given" or node.layer != site.layer:
            if source.buffer.dtype in ("integer", "bool"):
                return
            node = self._program_node(rows, step.time)
        node.site = site
        if node.op == "linear":  # whose result the site may show as heads
            node.shape = rows.shape[1:]
        self._stand_in(step, out, node)

    def _head(self, rows: View, time: float) -> Node | None:
        """Logits are wide, so a factor and a soft cap on them go into their product."""
        links, source, _ = links_behind(rows, time)
        head, scaling = source.buffer.node, scaling_of(links, self.length)
        if not (head and head.op == "linear" and scaling and source.is_in_order()):
            return None
        node = self._add("linear", head.inputs, head.shape, head.buffer.dtype, **vars(scaling))
        node.weights = head.weights
        return node

    def _cut_lookup(self, step: Step) -> None:
        table, ids, out = step.note.table, step.note.ids, step.note.out
        rows = self._rows_of([ids, out], len(ids.shape))
        if rows is None:
            return
        entry = table.with_axes(table.axes[1:]).merged()
        shape = (prod(rows[0].shape[1:]), prod(entry.shape))
        node = self._add("lookup", [self._node_for(rows[0], step.time)], shape, out.buffer.dtype)
        node.weights = {"table": table.with_axes([table.axes[0], *entry.axes])}
        self._stand_in(step, rows[1], node)

    def _cut_product(self, step: Step) -> None:
        product: Product = step.note
        if attention := self._attention.ending_in(step):
            return self._cut_attention(step, attention)
        left, right, out = product.left, product.right, product.out
        # In each of these, the weights come second and have their outputs before their inputs.
        forms = [(left, right.moved(1, 2), out), (right.moved(1, 2), left, out.moved(1, 2))]
        for x, matrices, y in forms[: 1 if product.bias else 2]:
            rows = self._rows_of([x, y, matrices.inserted(1, x.shape[1])], 2)
            if rows and self._cut_linear(step, *rows):
                return None
        return None

    def _cut_linear(self, step: Step, x: View, y: View, matrices: View) -> bool:
        """All three have the axes [token, ...slots] first."""
        slots, bias = prod(x.shape[1:-1]), step.note.bias
        one = matrices.with_axes(matrices.axes[-2:])
        if bias and not (slots == 1 and self.weights.holds(bias.buffer)):
            return False
        if self.weights.holds(matrices.buffer) and matrices.strides[0] == 0 and slots == 1:
            node = self._add("linear", [self._node_for(x, step.time)], y.shape[-1:], y.buffer.dtype)
            node.weights = {"weight": one} | ({"bias": bias} if bias else {})
        elif found := self._experts_in(matrices, step.time):
            inputs = [self._node_for(x, step.time), found[1]]
            node = self._add("indexed_linear", inputs, (slots, y.shape[-1]), y.buffer.dtype)
            node.weights = {"weight": found[0]}
        else:
            return False
        self._stand_in(step, y, node)
        return True

    def _experts_in(self, matrices: View, time: float) -> tuple[View, Node] | None:
        """The weights as [expert, output, input], and the node that picks one for each slot."""
        slots = matrices.with_axes(matrices.axes[1:-2])
        if self.weights.holds(matrices.buffer) and matrices.strides[0] == 0:
            varying = [axis for axis in slots.axes if axis[0] > 1 and axis[1]]
            if len(varying) > 1:
                return None
            axis = varying[0] if varying else (1, 0)
            numbers = Buffer(axis[0], "integer", values=tuple(range(axis[0])))
            ids = View(numbers, slots.shape, tuple(int(one == axis) for one in slots.axes))
            table = matrices.with_axes([axis, *matrices.axes[-2:]])
            return table, self._program_node(ids.inserted(0, self.length), time)
        lookup = None
        if (copy := matrices.buffer.only_write(time)) and copy.op == "copy":
            lookup = copy.inputs[0].buffer.node if copy.out.is_in_order() else None
        if not (lookup and lookup.op == "lookup" and matrices.offset == 0):
            return None
        table, size = lookup.weights["table"], lookup.shape[1]
        entries = matrices.with_axes(matrices.axes[:-2]).merged()
        if entries.axes != [(self.length * lookup.shape[0], size)] or table.strides[1:] != (1,):
            return None
        return table.with_axes([table.axes[0], *matrices.axes[-2:]]), lookup.inputs[0]

    def _cut_attention(self, step: Step, attention: Attention) -> None:
        first = attention.product
        queries = first.note.left.moved(0, 1)
        keys, values = first.note.right.moved(2, 0), step.note.right.moved(0, 1)
        sources = [origin(keys, first.time), origin(values, step.time)]
        # Heads that share keys and values get copies of them, which need not be made.
        if all(len(view.shape) == 4 and view.strides[2] == 0 for view, _ in sources) and (
            sources[0][0].shape[1:3] == sources[1][0].shape[1:3]
        ):
            sources = [(v.with_axes(v.axes[:2] + v.axes[3:]), time) for v, time in sources]
        else:
            sources = [(keys, first.time), (values, step.time)]
        inputs = [self._node_for(*source) for source in [(queries, first.time), *sources]]
        out = step.note.out.moved(0, 1)
        settings = vars(attention.scaling) | attention.mask | {"kv_heads": sources[0][0].shape[1]}
        node = self._add("attention", inputs, out.shape[1:], out.buffer.dtype, **settings)
        node.weights = {"sinks": attention.sinks.merged()} if attention.sinks else {}
        node.role = "attn_context"
        self._stand_in(step, out, node)

    def _cut_choice(self, step: Step) -> None:
        # Where only the best values are used, it does not matter which of two equal ones won.
        if len(self._readers.get(step.out.buffer, [])) < 2 and self._only_picks_values(step):
            return
        rows = self._rows_of([step.inputs[0], step.out], len(step.out.shape) - 1)
        if rows is None or prod(rows[1].shape[1:-1]) > 1:
            return
        scores = self._node_for(rows[0], step.time)
        self._stand_in(step, rows[1], self._add("choose", [scores], rows[1].shape[-1:], "integer"))

    def _only_picks_values(self, step: Step) -> bool:
        return all(one.op == "take" for one in self._readers.get(step.out.buffer, []))

    def _cut_chosen_scores(self, step: Step) -> None:
        """They get a node of their own, as faults in routing start from them."""
        axes = len(step.out.shape) - 1
        rows = self._rows_of([step.inputs[1], step.out], axes)
        choice = rows and self._node_holding(rows[0], step.time)
        if not (rows and choice and choice.op == "choose"):
            return
        if step.inputs[0].shape[-1] != prod(choice.inputs[0].shape):
            return
        picked = Step("take", fresh(step.out.shape, step.out.buffer.dtype), step.inputs)
        picked.time = step.time - 0.75
        picked.out.buffer.writes.append(picked)
        follow_tokens(picked, self.length)
        picked_rows = self._rows_of([step.inputs[1], picked.out], axes)
        if picked_rows:
            node = self._program_node(picked_rows[1], step.time)
            node.role = "expert_scores"
            self._stand_in(step, rows[1], node)
