"""Records the nodes of ggml's graph, whatever the architecture."""

from collections import defaultdict
from math import prod
from typing import Any

import numpy as np

from lockstep.dump import Dump
from lockstep_llama.choosing_sites import RANKINGS
from lockstep_llama.listing import Listing, Node
from lockstep_llama.recorder import Recorder
from lockstep_llama.steps import Step
from lockstep_llama.tensors import Tensor

# A scan's result goes on with its last state. The part before that has this source's size.
_SOURCE_LIKE_THE_RESULT = {"SSM_SCAN": 1, "GATED_DELTA_NET": 2}
_MASK_SLOT, _CELLS_SLOT = 3, 5  # of flash attention


def _by_token(tensor: Tensor, of_one: Node, rows: int) -> Any:
    """With the tokens first. Their axis is `rows` times as long as for one token, if any is."""
    values = tensor.values().ravel()
    if tensor.op in _SOURCE_LIKE_THE_RESULT:
        return values[: prod(tensor.source(_SOURCE_LIKE_THE_RESULT[tensor.op]).shape)]
    for axis, size in enumerate(of_one.shape):
        if (*of_one.shape[:axis], size * rows, *of_one.shape[axis + 1 :]) == tensor.shape:
            return values.reshape(-1, rows, prod(of_one.shape[: axis + 1])).swapaxes(0, 1)
    return values[:0]


def _is_mask(leaf: Node) -> bool:
    return "mask" in leaf.name


def _keys_seen(mask: Any, cells: Any, position: int) -> int:
    """How many keys a position sees, or -1 unless they are the latest. A cell is a position."""
    seen = np.sort(cells[~np.isinf(mask)])
    latest = np.arange(position + 1 - len(seen), position + 1)
    return len(seen) if np.array_equal(seen, latest) else -1


class Lister(Recorder):
    """Lists the graph of a call, and takes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.listing = Listing()

    def wants(self, tensor: Tensor) -> bool:
        self.listing.add(tensor)
        return False


class GraphRecorder(Recorder):
    """Takes the nodes that have sites in the graph for one token."""

    def __init__(self, dump: Dump | None, of_one_token: Listing) -> None:
        super().__init__(dump)
        self.tensors: list[str] = []  # in the order in which they are computed
        self._listing = of_one_token
        self._by_identity = {
            node.identity: node
            for node in of_one_token.nodes[:-1]
            if node.op not in ("NONE", "CONT")
        }
        self._inputs: dict[int, list[float]] = defaultdict(list)  # by leaf, for each position
        self._tokens: list[int] = []

        self._of_step = Listing()
        self._taken_in_step: set[int] = set()
        self._wanted: Node | None = None  # the node that is being computed
        self._choice: tuple[Node, Tensor] | None = None  # of experts; still to be written

    def start_step(self, step: Step) -> None:
        super().start_step(step)
        self._tokens += step.tokens
        self._of_step = Listing()
        self._taken_in_step.clear()

    def wants(self, tensor: Tensor) -> bool:
        own = self._of_step.add(tensor)
        node = self._wanted = own and self._by_identity.get(own.identity)
        if node is None:
            return False
        for slot, source in enumerate(node.sources):
            is_target = node.op == "CPY" and slot == 1
            if source is None or is_target or source.node in self._taken_in_step:
                continue
            origin = self._listing.nodes[source.node]
            if origin.op == "NONE" and not origin.holds:
                self._taken_in_step.add(source.node)
                self._inputs[source.node] += self._by_position(origin, tensor, slot)
            elif node.op == "MUL_MAT_ID" and origin.op in RANKINGS and origin.site:
                self._taken_in_step.add(source.node)
                self._choice = origin, tensor.source(slot)
        return bool(node.site) and node.op not in RANKINGS

    def take(self, tensor: Tensor) -> None:
        # To stop at a choice would break up a fused router. It stays in memory until the experts'
        # last product, and the input of that is always recorded.
        if self._choice:
            self._write_site(self._choice[0], self._choice[1].values())
            self._choice = None
        if self._wanted and self.dump:
            self._write_site(self._wanted, _by_token(tensor, self._wanted, self.rows))

    def graph(self) -> dict[str, Any]:
        """The graph file, with what its inputs have held."""
        for leaf, values in self._inputs.items():
            node = self._listing.nodes[leaf]
            if len(values) != len(self._tokens):
                continue
            if _is_mask(node):
                node.holds = "mask"
            elif values == [*range(len(values))] and "tokens" not in node.name:
                node.holds = "positions"
            else:
                node.holds = "tokens" if values == self._tokens else "values"
            if node.holds in ("mask", "values"):
                node.by_position = values
        return {
            "format": "lockstep-ggml-graph",
            "version": 1,
            "length": len(self._tokens),
            "nodes": self._listing.to_json(),
        }

    def _by_position(self, leaf: Node, reader: Tensor, slot: int) -> list[float]:
        """What an input holds for each of the step's rows, if it is one number."""
        given = reader.source(slot)
        values, keys = given.values().ravel(), given.shape[0]
        if not _is_mask(leaf) or values.size < self.rows * keys:
            return list(values.tolist()) if values.size == self.rows else []
        # Flash attention may be given a list of cells, and a mask over just those.
        sources = reader.sources if (reader.op, slot) == ("FLASH_ATTN_EXT", _MASK_SLOT) else []
        listed = sources[_CELLS_SLOT] if len(sources) > _CELLS_SLOT else None
        cells = listed.values().ravel()[:keys] if listed else np.arange(keys)
        masks = enumerate(values.reshape(-1, keys)[: self.rows], self.length - self.rows)
        return [_keys_seen(mask, cells, position) for position, mask in masks]

    def _write_site(self, node: Node, values: Any) -> None:
        if values.size:
            name = node.site if node.layer is None else f"layers.{node.layer}.{node.site}"
            self.write(name, values)
            if self.length == self.rows:
                self.tensors.append(name)
