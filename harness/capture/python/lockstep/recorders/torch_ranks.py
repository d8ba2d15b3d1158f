"""Sees a rank's part of a sum, on its way into torch.distributed.all_reduce."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch


class PartialSums:
    def __init__(self, undo: ExitStack) -> None:
        self._latest: Any = None
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        all_reduce = torch.distributed.all_reduce

        def observed(tensor: Any, *arguments: Any, **named: Any) -> Any:
            self._latest = tensor.clone()
            return all_reduce(tensor, *arguments, **named)

        undo.enter_context(patch.object(torch.distributed, "all_reduce", observed))

    def part_of(self, result: Any) -> Any:
        """If the module that gave this result has summed it over the ranks. Else None."""
        part, self._latest = self._latest, None
        return (
            part.reshape(result.shape)
            if part is not None and part.numel() == result.numel()
            else None
        )
