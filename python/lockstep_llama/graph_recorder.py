"""Records the nodes of ggml's graph, whatever the architecture."""

from collections import defaultdict
from copy import deepcopy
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
_MASKS = ("FLASH_ATTN_EXT", 3), ("SOFT_MAX", 1)  # by op and slot
_CELLS_SLOT = 5  # of flash attention


def _by_token(tensor: Tensor, of_one: Node, rows: int) -> Any:
    """With the tokens first. Their axis is `rows` times as long as for one token, if any is."""
    values = tensor.values().ravel()
    if tensor.op in _SOURCE_LIKE_THE_RESULT:
        return values[: prod(tensor.source(_SOURCE_LIKE_THE_RESULT[tensor.op]).shape)]
    for axis, size in enumerate(of_one.shape):
        if (*of_one.shape[:axis], size * rows, *of_one.shape[axis + 1 :]) == tensor.shape:
            return values.reshape(-1, rows, prod(of_one.shape[: axis + 1])).swapaxes(0, 1)
    return values[:0]


def _name_of(node: Node) -> str:
    return node.site if node.layer is None else f"layers.{node.layer}.{node.site}"


class Lister(Recorder):
    """Lists the graph of a call, and takes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.listing = Listing()
        self.has_flash_attention_on_cpu = False

    def wants(self, tensor: Tensor) -> bool:
        self.has_flash_attention_on_cpu |= tensor.op == "FLASH_ATTN_EXT" and tensor.is_on_cpu
        self.listing.add(tensor)
        return False


class GraphRecorder(Recorder):
    """Takes the nodes that have sites in the graph for one token."""

    def __init__(self, dump: Dump | None, of_one_token: Listing) -> None:
        super().__init__(dump)
        self._listing = Listing()
        self._listing.nodes = deepcopy(of_one_token.nodes)
        self._written: dict[str, list[int]] = defaultdict(list)  # by tensor: the steps
        self._by_identity = {
            node.identity: node
            for node in self._listing.nodes[:-1]
            if node.op not in ("NONE", "CONT")
        }
        self._inputs: dict[int, list[float]] = defaultdict(list)  # by leaf, for each position
        self._masks: set[int] = set()  # of those leaves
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
                self._inputs[source.node] += self._by_position(source.node, tensor, slot)
            elif node.op == "MUL_MAT_ID" and origin.op in RANKINGS and origin.site:
                self._taken_in_step.add(source.node)
                self._choice = origin, tensor.source(slot)
        # Sparse attention computes a mask, which is then taken on trust like any other.
        return node.op == "TOP_K_MASK" or (bool(node.site) and node.op not in RANKINGS)

    def take(self, tensor: Tensor) -> None:
        # To stop at a choice would break up a fused router. It stays in memory until the experts'
        # last product, and the input of that is always recorded.
        if self._choice:
            self._write_site(self._choice[0], self._choice[1].values())
            self._choice = None
        if self._wanted and self._wanted.op == "TOP_K_MASK":
            self._wanted.holds = "mask"
            self._wanted.by_position += self._keys_seen(tensor, None)
        elif self._wanted and self.dump:
            self._write_site(self._wanted, _by_token(tensor, self._wanted, self.rows))

    def keep_whole_sites(self, dump: Dump) -> list[str]:
        """Returns their names, in the order of computing. The others have no row for each token."""
        for node in self._listing.nodes[:-1]:
            if node.site and len(self._written[_name_of(node)]) <= dump.step:
                for step in self._written.pop(_name_of(node)):
                    dump.file_of(_name_of(node), step).unlink()
                node.site = ""
        return list(self._written)

    def graph(self) -> dict[str, Any]:
        """The graph file, with what its inputs have held."""
        for leaf, values in self._inputs.items():
            node = self._listing.nodes[leaf]
            if len(values) != len(self._tokens):
                node.holds = "unknown"
            elif leaf in self._masks:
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

    def _by_position(self, leaf: int, reader: Tensor, slot: int) -> list[float]:
        """What an input holds for each of the step's rows, if it is one number."""
        given = reader.source(slot)
        if "mask" in self._listing.nodes[leaf].name or (reader.op, slot) in _MASKS:
            self._masks.add(leaf)
            # Flash attention may be given a list of cells, and a mask over just those.
            sources = reader.sources if reader.op == "FLASH_ATTN_EXT" else []
            return self._keys_seen(given, next(iter(sources[_CELLS_SLOT:]), None))
        values = given.values().ravel()
        if reader.op == "ROPE" and values.size == 4 * self.rows:
            values = values[: self.rows]  # the first of a position's four axes
        return list(values.tolist()) if values.size == self.rows else []

    def _keys_seen(self, mask: Tensor, listed: Tensor | None) -> list[float]:
        """For each row, or -1 unless they are the latest keys. A cache's cell is a position."""
        columns = mask.shape[0]
        cells = listed.values().ravel()[:columns] if listed else np.arange(columns)
        counts: list[float] = []
        lines = mask.values().reshape(-1, columns)[: self.rows]
        for position, line in enumerate(lines, self.length - self.rows):
            seen = np.sort(cells[~np.isinf(line)])
            latest = np.arange(position + 1 - len(seen), position + 1)
            counts.append(len(seen) if np.array_equal(seen, latest) else -1)
        return counts

    def _write_site(self, node: Node, values: Any) -> None:
        if values.size and self.dump:
            self.write(_name_of(node), values)
            self._written[_name_of(node)].append(self.dump.step)
