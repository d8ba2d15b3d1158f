"""Writes the steps behind whole tensors as the nodes of a graph, and that as a model's folder."""

import json
from dataclasses import replace
from math import inf, prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lockstep.describing.graph_file import FORMAT
from lockstep.describing.primitives import Product
from lockstep.describing.programs import ProgramWriter
from lockstep.describing.views import Buffer, CannotDescribe, Step, View, fresh, steps_behind
from lockstep.describing.weights import Weights

GRAPH_FILE = "lockstep-graph.json"
# So many calls may be judged against a graph of whole tensors.
_MOST_ROWS = 2**31


class _StoredOnly(Weights):
    """A copy of a stored tensor may be of another type, or be changed in place."""

    def holds(self, buffer: Buffer) -> bool:
        return buffer.stored is not None

    def is_rounded(self, buffer: Buffer) -> bool:
        return False

    def index_of(self, buffer: Buffer) -> int:
        if buffer not in self._indices:
            self._indices[buffer] = len(self.entries)
            self.entries.append(self._entry_of(buffer))
        return self._indices[buffer]


def _with_typed_constants(step: Step) -> list[View]:
    """A kernel may hold a constant in the type of the values that it meets."""
    types = (view.buffer for view in (step.out, *step.inputs) if view.buffer.values is None)
    dtype = next((buffer.dtype for buffer in types if buffer.holds_floats()), "f64")
    dtype = "f32" if dtype in ("e4m3", "e5m2") else dtype
    return [
        view
        if view.buffer.values is None
        else replace(view, buffer=replace(view.buffer, dtype=dtype))
        for view in step.inputs
    ]


def head_width_of(view: View) -> int | None:
    """If it is the result of attention, whose heads then lie side by side."""
    steps = steps_behind([view], inf, lambda _: False)
    computing = [step for step in steps if step.op != "copy"]
    last = computing[-1].note if computing else None
    if not isinstance(last, Product) or all(step.op != "softmax" for step in steps):
        return None
    is_rearranged = prod(last.out.shape) == prod(view.shape) and last.out.shape[0] > 1
    return (
        last.out.shape[-1]
        if is_rearranged
        and view.shape[-1] > last.out.shape[-1]
        and view.shape[-1] % last.out.shape[-1] == 0
        else None
    )


def longest_outer_axis(shape: tuple[int, ...]) -> int:
    """Not the last, unless no other has more than one place."""
    outer = [axis for axis, size in enumerate(shape[:-1]) if size > 1] or [len(shape) - 1]
    return max(outer, key=lambda axis: shape[axis])


class WholeGraph:
    """Its nodes are entries of the graph file, and a buffer's `node` is the index of one plus 1."""

    def __init__(self, weights: Weights | None = None) -> None:
        self.weights = weights or _StoredOnly()
        self.nodes: list[dict[str, Any]] = []
        self._programs: dict[str, int] = {}  # layers share them

    def add_input(self, site: dict[str, Any], view: View) -> None:
        self._add(site | {"op": "input", "inputs": []}, view, None)

    def add(self, site: dict[str, Any], view: View, row_axis: int | None = None) -> None:
        """Raises CannotDescribe if its values need an unknown op."""
        ordered = view if row_axis is None else view.moved(row_axis, 0)
        result = fresh(ordered.shape, view.buffer.dtype)
        writer = ProgramWriter(1, self.weights)
        writer.index_of(result.buffer)
        steps = steps_behind([view], inf, lambda one: not one.stored and self.weights.holds(one))
        for step in steps:
            if isinstance(step.note, CannotDescribe):
                raise step.note
            if step.op == "unknown":
                raise CannotDescribe(f"it uses {step.note}, which the reference lacks")
            if any(one.buffer.is_blank() and 0 not in one.shape for one in step.inputs):
                raise CannotDescribe("it reads a tensor that is never given values")
            if not any(0 in one.shape for one in step.inputs):  # a sum of nothing stays 0
                writer.add(step.op, step.out, *_with_typed_constants(step))
        writer.add("copy", *(one.inserted(len(one.shape), 1) for one in (result, ordered)))
        axis = self._tile_axis(view, steps) if row_axis is None else 0
        tiles = {
            "count": result.shape[axis],
            "stride": result.strides[axis],
            "lane": result.shape[-1],
        }
        text = writer.program.text | {"tiles": tiles}
        text["length"] = 1 if row_axis is None else result.shape[0]
        entry = {
            "op": "program",
            "inputs": [number - 1 for number in writer.program.inputs],
            "program": self._programs.setdefault(json.dumps(text), len(self._programs)),
            "weights": writer.program.weights,
        }
        if row_axis is None:
            entry["head_width"] = site.get("head_width") or head_width_of(view)
        self._add(site | entry, view, row_axis)

    def _tile_axis(self, view: View, steps: list[Step]) -> int:
        """A tile of a product has some of its outputs if its weights outweigh its input."""
        for step in steps:
            if isinstance(step.note, Product) and self.weights.holds(step.note.right.buffer):
                _, rows, outputs = step.note.out.shape
                if outputs == view.shape[-1] > rows:
                    return len(view.shape) - 1
        return longest_outer_axis(view.shape)

    def _add(self, entry: dict[str, Any], view: View, row_axis: int | None) -> None:
        entry |= {
            "shape": view.shape,
            "dtype": "engine" if view.buffer.holds_floats() else "integer",
        }
        if row_axis is None:
            entry |= {"heads": 0, "width": prod(view.shape)}
        else:
            heads = prod(view.shape[:-1]) // view.shape[row_axis]
            entry |= {
                "heads": heads if heads > 1 else 0,
                "width": view.shape[-1],
                "row_axis": row_axis,
            }
        self.nodes.append({key: value for key, value in entry.items() if value is not None})

    def content(self) -> dict[str, Any]:
        return {
            "layers": 1 + max(node.get("layer", -1) for node in self.nodes),
            "length": _MOST_ROWS,
            "weights": self.weights.entries,
            "programs": [json.loads(text) for text in self._programs],
            "nodes": self.nodes,
        }


def _as_stored(tensor: Any) -> Any:
    """The reference takes floats of 8 bits and short integers for quantised levels."""
    if tensor.is_floating_point():
        return tensor if tensor.itemsize > 1 else tensor.bfloat16()
    if tensor.dtype in (torch.bool, torch.int32):
        return tensor
    tensor = tensor.long()
    if tensor.numel() > 0 and max(-int(tensor.min()), int(tensor.max())) > 2**53:
        raise CannotDescribe("it has integers past 2^53, which the reference cannot hold")
    return tensor


def write_weights(folder: Path, stored: dict[Buffer, Any], used: list[Buffer]) -> None:
    tensors, storages = {}, set()
    for buffer in dict.fromkeys(used):
        tensor = _as_stored(stored[buffer])
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tensors that share their memory.
        tensors[buffer.stored and buffer.stored[0]] = (
            tensor.clone() if storage in storages else tensor
        )
        storages.add(storage)
    save_file(tensors, folder / "model.safetensors")


def write_graph(folder: Path, content: dict[str, Any], settings: dict[str, Any]) -> None:
    config = json.dumps({"model_type": "module", **settings})
    about = {"model_type": "module", "maker": f"PyTorch {torch.__version__}", "config": config}
    (folder / "config.json").write_text(config, encoding="utf-8")
    graph = FORMAT | about | {"context": 0, "parameters": []} | content
    (folder / GRAPH_FILE).write_text(json.dumps(graph, separators=(",", ":")), encoding="utf-8")
