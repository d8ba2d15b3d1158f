"""Writes any PyTorch module as a model's folder."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lockstep.describing.graph_file import graph_of
from lockstep.describing.nodes import NodeCutter
from lockstep.describing.token_pass import length_for, trace_pass
from lockstep.describing.views import Buffer, CannotDescribe
from lockstep.describing.weights import Weights
from lockstep.formulas.cutting import Cutter
from lockstep.formulas.frameworks import as_tensor
from lockstep.formulas.graph import WholeGraph, write_graph, write_weights
from lockstep.formulas.tape import FormulaTape, StoringTape
from lockstep.module_sites import numbered
from lockstep.path_sites import PathWatcher, Tapped
from lockstep.recorders.torch_taps import tensors_among


class _PrecisionOfPort:
    """A port may compute in any precision. So the module's own floats become the engine's, but for
    those that follow from positions alone, such as RoPE's angles."""

    def __init__(self, tape: StoringTape, module: Any, inputs: Sequence[Any]) -> None:
        tensors = [one for one in (*module.parameters(), *inputs) if one.is_floating_point()]
        coarsest = min(tensors, key=lambda one: one.itemsize, default=torch.empty(0))
        self.tape, self.own, self.done = tape, tape.dtype_of(coarsest), 0

    def mark(self) -> None:
        """The steps since the last call."""
        for step in self.tape.steps[self.done :]:
            inputs = [view.buffer for view in step.inputs]
            for buffer in inputs:
                if buffer.stored and buffer.dtype == self.own:
                    buffer.dtype = "engine"
            out = step.out.buffer
            follows = any(buffer.dtype == "engine" for buffer in inputs)
            if out.dtype == self.own and (follows or self.own in ("f16", "bf16")):
                out.dtype = "engine"
            elif out.holds_floats() and out.dtype == "f64":
                out.dtype = "f32"
        self.done = len(self.tape.steps)


def _is_causal_model(module: Any, inputs: Sequence[Any]) -> bool:
    """Whether it takes ids and gives a row for each, which no later id changes."""
    ids = inputs[0] if len(inputs) == 1 else None
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.ndim != 2:
        return False
    other, half = ids.clone(), ids.shape[1] // 2
    other[:, half:] = (ids[:, half:] == 0).to(ids.dtype)
    with torch.no_grad():
        first, second = (tree_leaves(module(one))[0] for one in (ids, other))
    has_rows = isinstance(first, torch.Tensor) and first.shape[:-1] == ids.shape
    return has_rows and half > 0 and torch.equal(first[:, :half], second[:, :half])


class _TokenTape(StoringTape):
    def tensor_over(self, buffer: Buffer, shape: Any, dtype: Any) -> Any:
        """A copy, as the nodes take it that no stored buffer is written."""
        return self.filled_from(buffer, shape, dtype)


def _by_tokens(module: Any, ids: Any) -> tuple[dict[str, Any], StoringTape, Weights]:
    """As for a model of transformers, so that an engine may run it in any steps."""
    sizes = {size for tensor in module.state_dict().values() for size in tensor.shape}
    tape = _TokenTape(length_for(ids.shape[1], 0, sizes))
    tape.name_tensors_of(module)
    layers = trace_pass(tape, module, int(ids.max()), lambda own: module(own.to(ids.dtype)))
    _PrecisionOfPort(tape, module, []).mark()
    cutter = NodeCutter(tape.length, tape.steps)
    for step in tape.steps:
        cutter.take(step)
    graph = graph_of(cutter, 1)
    if tape.asked_for_length or any(node["op"] == "unknown" for node in graph["nodes"]):
        raise CannotDescribe("it has no graph for any number of tokens")
    return graph | {"layers": layers, "length": tape.length}, tape, cutter.weights


def _by_calls(module: Any, inputs: Sequence[Any]) -> tuple[dict[str, Any], StoringTape, Weights]:
    """Each call is one row, with the shapes of the example."""
    tape, graph = FormulaTape(), WholeGraph()
    tape.name_tensors_of(module)
    precision = _PrecisionOfPort(tape, module, tensors_among(inputs))

    cutter = Cutter(tape, graph)

    def take_input(real: Any) -> Any:
        return watcher.note_seen(
            cutter.take_input({"site": numbered("input", len(graph.nodes))}, real)
        )

    def tap(tapped: Tapped) -> Any:
        precision.mark()
        is_site = tapped.is_new or not tapped.is_input
        return cutter.cut(watcher.site_of(tapped), tapped.tensor) if is_site else tapped.tensor

    watcher = PathWatcher(module, tap)
    with ExitStack() as undo, tape.running():
        watcher.attach(undo)
        results = tensors_among(module(*tree_map_only(torch.Tensor, take_input, inputs)))
        if not results:
            raise CannotDescribe("it returns no tensor")
        precision.mark()
        for index, tensor in enumerate(results):
            cutter.cut({"site": numbered("output", index)}, tensor)
    return graph.content(), tape, graph.weights


def write_module(module: Any, folder: Path, inputs: Sequence[Any]) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    inputs = tree_map(as_tensor, inputs)
    described = None
    if _is_causal_model(module, inputs):
        # It may fit only the example's length, and then fails in any way at another.
        with suppress(CannotDescribe, RuntimeError, AssertionError, ValueError, IndexError):
            described = _by_tokens(module, inputs[0])
    content, tape, weights = described or _by_calls(module, inputs)
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder, tape.stored, weights.tensors())
    write_graph(folder, content, {"class": type(module).__name__, "takes_tokens": bool(described)})
