"""Gives the listed nodes their layers, and names those that are to be recorded."""

import re
from collections import Counter

from lockstep_llama.listing import Listing, Node

RANKINGS = "ARGSORT", "TOP_K"

_OF_NODE = re.compile(r"(.*?)(?:-(\d+))?(?: \(.*)?", re.DOTALL)
_OF_WEIGHT = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?", re.DOTALL)
_UNSAFE = re.compile(r"[^\w.]+|^\d+\.", re.ASCII)

_OVER_ALL_KEYS = "LIGHTNING_INDEXER", "TOP_K_MASK"
_KEEPING_THE_SHAPE = "MUL_MAT", "SCALE", "UNARY", "SOFT_MAX", "GET_ROWS", "CONT", "CPY", "CONCAT"


def _parts(pattern: re.Pattern[str], name: str) -> tuple[str, ...]:
    found = pattern.fullmatch(name)
    assert found  # each of the two patterns fits any name
    return found.groups("")


class _Chooser:
    def __init__(self, listing: Listing) -> None:
        self.listing, self.nodes = listing, listing.nodes
        self.without_rows: set[int] = set()
        self.latest_layer = -1
        # Only those that the logits or a cache need.
        self.readers: list[set[int]] = [set() for _ in self.nodes]
        for index, node in reversed([*enumerate(self.nodes)]):
            if node is self.nodes[-1] or self.readers[index] or node.op in ("SET_ROWS", "CPY"):
                for source in filter(None, node.sources):
                    self.readers[source.node].add(index)

    def run(self, observe: str) -> None:
        uses: Counter[tuple[int | None, str]] = Counter()
        for index, node in enumerate(self.nodes):
            label = self.place(node)
            if self.lacks_rows(node):
                self.without_rows.add(index)
            node.site = ""
            is_wanted = observe == "all" or (observe == "kept" and self.is_kept(index))
            if is_wanted and self.can_be_recorded(index):
                uses[node.layer, label] += 1
                use = uses[node.layer, label]
                node.site = label if use == 1 else f"{label}.{use}"
        self.nodes[-1].site, self.nodes[-1].layer = "logits", None

    def place(self, node: Node) -> str:
        """Sets its layer. Returns what to call it: llama.cpp's name or its weight's, and its op."""
        label, layer = _parts(_OF_NODE, node.name)
        # llama.cpp names its fused ops by the size of a call.
        if node.name.startswith(("node_", "__")):
            label = ""
        sources = [self.nodes[source.node] for source in node.sources if source]
        for source in sources:
            if source.holds == "weights":
                of_weight, name = _parts(_OF_WEIGHT, source.name)
                layer, label = of_weight or layer, label or name
        earlier = [source.layer for source in sources if source.layer is not None]
        ends_the_model = label == "norm" or label.startswith("result_")
        if node.op != "NONE" and (layer or (earlier and not ends_the_model)):
            node.layer = self.latest_layer = int(layer or max(*earlier, self.latest_layer))
        if label == "l_out" and node.layer is not None:
            return "layer_out"
        if label == "result_norm" and node.layer is None:
            return "final_norm"
        return f"{_UNSAFE.sub('_', label) or 'ggml'}.{node.kind.lower()}"

    def lacks_rows(self, node: Node) -> bool:
        """What follows from a cache has its shape, until attention or a scan has read it."""
        if node.op == "NONE":
            return node.holds == "cache"
        if node.op in _OVER_ALL_KEYS:
            return True
        first, second = next(iter(node.sources), None), self.listing.source_of(node, 1)
        if node.op == "GET_ROWS" and first and self.is_an_input(first.node):
            return True
        if node.op == "MUL_MAT" and second and second.op == "SOFT_MAX":
            return False
        return node.op in _KEEPING_THE_SHAPE and bool(first and first.node in self.without_rows)

    def is_an_input(self, index: int) -> bool:
        return self.nodes[index].op == "NONE" and not self.nodes[index].holds

    def is_read_by(self, index: int, *ops: str) -> bool:
        return any(self.nodes[reader].op in ops for reader in self.readers[index])

    def can_be_recorded(self, index: int) -> bool:
        op = self.nodes[index].op
        if op in RANKINGS:
            return self.is_read_by(index, "MUL_MAT_ID")
        # FILL makes the scores of a router's groups, which hold infinities.
        is_computed = op not in ("NONE", "CONT", "CPY", "SET_ROWS", "FILL")
        return is_computed and index not in self.without_rows and bool(self.readers[index])

    def feeds_a_product(self, index: int) -> bool:
        copies = [reader for reader in self.readers[index] if self.nodes[reader].op == "CONT"]
        is_read = self.is_read_by(index, "MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT")
        return is_read or any(map(self.feeds_a_product, copies))

    def is_kept(self, index: int) -> bool:
        """A router is fused whole, and its choice is read where the experts take it."""
        node = self.nodes[index]
        if node.op in RANKINGS:
            return True
        if node.name.startswith(("ffn_moe_probs", "ffn_moe_weights")):
            return False
        return len(self.readers[index]) > 1 or self.feeds_a_product(index)


def choose_sites(listing: Listing, observe: str) -> None:
    """`observe` is all, kept or logits."""
    _Chooser(listing).run(observe)
