"""Turns nodes into the JSON of a graph file."""

import json
from collections import Counter
from math import prod
from typing import Any

from lockstep import family_sites
from lockstep.describing.nodes import Node, NodeCutter
from lockstep.describing.views import CannotDescribe

FORMAT = {"format": "lockstep-graph", "version": 1}


def _needed(nodes: list[Node]) -> list[Node]:
    """The sites up to the logits, and all that they are computed from."""
    last = next((node for node in nodes if node.site and node.site.name == "logits"), None)
    if last is None:
        raise CannotDescribe("it gives no logits with a row for each token")
    nodes = nodes[: nodes.index(last) + 1]
    needed = {node for node in nodes if node.site}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node in needed]


def _give_routing_roles(nodes: list[Node]) -> dict[Node, Node]:
    """Returns, for each node whose values are listed in the order of a choice, that choice."""
    in_order_of: dict[Node, Node] = {}
    carries_experts: set[Node] = set()
    for node in nodes:
        if node.op == "indexed_linear":
            ids = node.inputs[1]
            choice = in_order_of.get(ids, ids)
            if choice.op == "choose":
                choice.role = "expert_choice"
                carries_experts.add(node)
        elif node.op == "program" and any(one in carries_experts for one in node.inputs):
            weights = [one for one in node.inputs if one in in_order_of]
            if weights:
                node.role = "experts_out"
                if weights[0].role is None:
                    weights[0].role = "expert_weights"
        elif node.op == "program":
            for one in node.inputs:
                choice = one if one.op == "choose" else in_order_of.get(one, node)
                if choice.op == "choose" and prod(node.shape) == prod(choice.shape):
                    in_order_of[node] = choice
    for node in nodes:
        if node.op == "program" and not _is_shared_expert(node):
            shared = [one for one in node.inputs if _is_shared_expert(one)]
            if shared and len(node.inputs) > len(shared):
                node.role = node.role or "experts_sum"
                for one in shared:
                    one.role = "shared_expert"
    return in_order_of


def _is_shared_expert(node: Node) -> bool:
    name = node.site.name if node.site else ""
    return any(word in name for word in ("shared_expert", "shared_mlp")) and "_gate" not in name


def _heads_of(node: Node) -> int:
    if node.op in ("attention", "indexed_linear"):
        return node.shape[0]
    sizes = [size for size in node.shape if size > 1]
    if node.site and node.site.name in family_sites.WITH_HEADS:
        return prod(sizes[:-1])
    return sizes[0] if node.site and node.op != "lookup" and len(sizes) > 1 else 0


# For nodes that are no module's result, but that an engine may well record.
_NAMES_OF_ROLES = {"attn_context": "attention.context", "expert_choice": "experts.choice"}


def graph_of(cutter: NodeCutter, routed_scale: float) -> dict[str, Any]:
    nodes = _needed(cutter.nodes)
    in_order_of = _give_routing_roles(nodes)
    indices = {node: index for index, node in enumerate(nodes)}
    programs: dict[str, int] = {}  # layers share them
    repeats: Counter[Any] = Counter()
    entries = []
    for node in nodes:
        if node.op == "missing":
            raise node.settings["error"]
        heads = _heads_of(node)
        entry = {
            "op": node.op,
            "inputs": [indices[one] for one in node.inputs],
            "layer": node.layer,
            "site": node.site.name if node.site else None,
            "module": node.site.module if node.site else None,
            "role": node.role,
            "order_of": indices[in_order_of[node]] if node in in_order_of else None,
            "dtype": node.buffer.dtype.replace("bool", "integer"),
            "heads": heads,
            "width": prod(node.shape) // max(heads, 1),
            **node.settings,
            **{name: cutter.weights.reference_to(view) for name, view in node.weights.items()},
        }
        if any(cutter.weights.is_rounded(view.buffer) for view in node.weights.values()):
            entry["dtype"] = "engine"  # however exactly it then multiplies
        if node.role in ("expert_scores", "expert_weights", "experts_out"):
            entry["routed_scale"] = routed_scale
        if not node.site and (name := _NAMES_OF_ROLES.get(node.role or "")):
            repeats[node.layer, name] += 1
            count = repeats[node.layer, name]
            entry["site"] = name if count == 1 else f"{name}.call{count - 1}"
        if node.op == "program":
            entry["program"] = programs.setdefault(json.dumps(entry["program"]), len(programs))
        entries.append({key: value for key, value in entry.items() if value is not None})
    return {
        "weights": cutter.weights.entries,
        "programs": [json.loads(text) for text in programs],
        "nodes": entries,
    }
