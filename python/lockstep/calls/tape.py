"""The tape on which a folder's model makes a dump's calls again."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.describing.tape import Tape
from lockstep.describing.views import CannotDescribe
from lockstep.describing.weights import Weights
from lockstep.formulas.tape import FormulaTape


class CallsTape(FormulaTape):
    """The model may branch on the inputs in `known`. Its weights stay in the checkpoint, and any
    16-bit type stands for the engine's own."""

    def __init__(self) -> None:
        super().__init__()
        self.known = {}
        self.weights = Weights()

    def dtype_of(self, tensor: Any) -> str:
        return Tape.dtype_of(self, tensor)

    def without_values(self, item: Any, name: str = "") -> Any:
        return Tape.without_values(self, item)

    def rewrite_of(self, op: Any, name: str, named: dict[str, Any]) -> Callable[[], Any] | None:
        if name == "embedding" and self.weights.holds(self.view(named["weight"]).buffer):
            return lambda: self._looked_up(named["weight"], named["indices"])
        return super().rewrite_of(op, name, named)

    def _looked_up(self, table: Any, ids: Any) -> Any:
        """Only the rows that are asked for are then read, of a table that may be huge."""
        few = 8
        if ids.numel() * few > len(table):
            return NotImplemented
        try:
            with torch._C._DisableTorchDispatch():
                rows = self.real_of(ids).flatten().tolist()
        except CannotDescribe:
            return NotImplemented
        if not all(0 <= row < len(table) for row in rows):
            raise CannotDescribe(f"it has an id past its table of {len(table)}")
        found = torch.stack([table[row] for row in rows]).view(*ids.shape, -1)
        # This changes no value. It shows in the graph that they come from the ids.
        return torch.where(ids[..., None] >= 0, found, 0)
