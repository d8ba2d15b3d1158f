"""ggml's graph for one call, without its views and its copies between devices."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lockstep_llama.tensors import Shape, Tensor


@dataclass
class Source:
    node: int
    offset: int = 0  # in values, as are the strides
    shape: Shape = ()
    strides: Shape = ()


@dataclass
class Node:
    op: str  # "NONE" for a leaf
    kind: str  # the op's name, or that of its unary or gated function
    name: str
    shape: Shape
    # A hash of what it is computed from, and how many earlier nodes have that hash. A node has the
    # same in calls of any size, and however a backend reorders the graph.
    identity: tuple[int, int]
    settings: list[int] = field(default_factory=list)
    sources: list[Source | None] = field(default_factory=list)
    holds: str = ""  # of a leaf: weights, cache, or what an input is
    by_position: list[float] = field(default_factory=list)
    layer: int | None = None
    site: str = ""


class Listing:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._roots: dict[int, Source] = {}  # by a tensor's address
        self._seen: list[Tensor] = []
        self._repeats: Counter[int] = Counter()

    def source_of(self, node: Node, slot: int) -> Node | None:
        source = node.sources[slot] if slot < len(node.sources) else None
        return self.nodes[source.node] if source else None

    def add(self, tensor: Tensor) -> Node | None:
        """Takes the tensors in the order of their computing. Gives nothing for a view."""
        self._seen.append(tensor)
        if tensor.is_view:
            return None
        sources = [self._view_of(one) if one else None for one in tensor.sources]
        hashes = [self.nodes[one.node].identity[0] for one in sources if one]
        kind = tensor.kind
        if tensor.op == "CONT":
            # A copy may be there only in calls of some sizes, so what reads it looks through it.
            identity = hashes[0], -1
        else:
            own = hash((kind, *hashes))
            identity = own, self._repeats[own]
            self._repeats[own] += 1
        node = Node(tensor.op, kind, tensor.name, tensor.shape, identity, tensor.settings, sources)
        self._append(tensor, node)
        return node

    def to_json(self) -> list[dict[str, Any]]:
        """Tensors without values are left out."""
        kept = [index for index, node in enumerate(self.nodes) if 0 not in node.shape]
        numbers = {index: number for number, index in enumerate(kept)}

        def of_source(source: Source | None) -> dict[str, Any] | None:
            if source is None or source.node not in numbers or 0 in source.shape:
                return None
            return vars(source) | {"node": numbers[source.node]}

        def of_node(node: Node) -> dict[str, Any]:
            optional = "settings", "holds", "by_position", "layer", "site"
            return {
                "op": node.kind,
                "name": node.name,
                "shape": node.shape,
                "sources": [*map(of_source, node.sources)],
            } | {key: vars(node)[key] for key in optional if vars(node)[key] not in (None, "", [])}

        return [of_node(self.nodes[index]) for index in kept]

    def _append(self, tensor: Tensor, node: Node) -> Source:
        self._roots[tensor.address] = Source(len(self.nodes))
        self.nodes.append(node)
        return self._roots[tensor.address]

    def _view_of(self, tensor: Tensor) -> Source:
        root = tensor
        while root.is_view:
            root = root.source(0)
        whole = self._roots.get(root.address) or self._first_sight_of(root)
        offset, strides = tensor.place_in(root)
        return Source(whole.node, whole.offset + offset, tensor.shape, strides)

    def _first_sight_of(self, tensor: Tensor) -> Source:
        """A leaf, or the scheduler's copy for another device, which it calls DEVICE#NAME#NUMBER."""
        name = tensor.name
        if "#" in name:
            name = name.split("#")[1]
            for seen in reversed(self._seen):
                is_named = seen.name.startswith(name) if tensor.has_cut_name else seen.name == name
                if is_named and seen.shape == tensor.shape:
                    self._roots[tensor.address] = self._view_of(seen)
                    return self._roots[tensor.address]
        holds = tensor.holds
        identity = hash(name if holds else ""), 0
        return self._append(tensor, Node("NONE", "NONE", name, tensor.shape, identity, holds=holds))
