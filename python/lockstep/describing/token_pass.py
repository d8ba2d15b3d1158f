"""Traces a language model's pass over one sequence, and marks its sites."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch

from lockstep import family_sites
from lockstep.describing.nodes import Site
from lockstep.describing.tape import Tape
from lockstep.module_sites import ModuleWatcher


def length_for(tokens: int, context: int, taken: set[int]) -> int:
    """A prime that divides no size of the model, so that a token axis shows by its size."""

    def suits(length: int) -> bool:
        return all(length % n for n in range(2, int(length**0.5) + 1)) and all(
            size % length for size in taken if size
        )

    length = next(filter(suits, count(max(tokens, 17))))
    if tokens <= context < length:  # tables of positions end there
        return next(filter(suits, range(context, 16, -1)), length)
    return length


def trace_pass(tape: Tape, model: Any, any_id: int, run: Callable[[Any], Any]) -> int:
    """run(ids) calls the model. Returns the number of layers."""

    def mark(name: str, layer: int | None, module: str | None, tensor: Any) -> Any:
        marked = torch.empty_like(tensor)
        if not tensor.is_complex():
            tape.map("site", tape.view(marked), tape.view(tensor), note=Site(name, layer, module))
        return tensor if tensor.is_complex() else marked

    with ExitStack() as undo, tape.running():
        watcher = ModuleWatcher(model, mark)
        if hasattr(model, "get_output_embeddings") and family_sites.covers(model):
            family_sites.FamilyWatcher(model, mark, has_scores=False).attach(undo)
        watcher.attach(undo)
        ids = torch.empty(1, tape.length, dtype=torch.int64)
        tape.map("tokens", tape.view(ids), note=any_id)
        run(ids)
    return len(watcher.layers)
