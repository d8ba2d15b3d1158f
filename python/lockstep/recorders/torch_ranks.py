"""Sees a rank's part of a sum, on its way into torch.distributed.all_reduce."""

import threading
from contextlib import ExitStack
from itertools import count
from typing import Any
from uuid import uuid4

import torch

from lockstep.dump import Dump
from lockstep.patching import wrapped

_recordings = count()


def _id_of_run() -> str:
    """The same on every rank, though none waits for another: the first to ask sets it."""
    store = torch.distributed.distributed_c10d._get_default_store()
    return str(store.compare_set(f"lockstep/{next(_recordings)}", "", uuid4().hex).decode())


class PartialSums:
    def __init__(self, dump: Dump, undo: ExitStack) -> None:
        self._dump, self._latest = dump, threading.local()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            dump.meta["run"] = _id_of_run()
            undo.enter_context(wrapped(torch.distributed, "all_reduce", self._observe))

    def _observe(self, all_reduce: Any, tensor: Any, *arguments: Any, **named: Any) -> Any:
        self._latest.part = tensor.clone()
        self._latest.group = named.get("group", arguments[1] if len(arguments) > 1 else None)
        return all_reduce(tensor, *arguments, **named)

    def part_of(self, result: Any) -> Any:
        """If the module that gave this result has summed it over the ranks. Else None."""
        part = vars(self._latest).pop("part", None)
        if part is None or part.numel() != result.numel():
            return None
        self._dump.meta["ranks"] = torch.distributed.get_world_size(self._latest.group)
        return part.reshape(result.shape)
