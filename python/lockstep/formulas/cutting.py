"""Cuts a module's steps into nodes as it runs: each site's tensor is replaced by that of a node."""

from typing import Any

from lockstep.describing.views import Buffer, View
from lockstep.formulas.graph import WholeGraph
from lockstep.formulas.tape import FormulaTape


class Cutter:
    def __init__(self, tape: FormulaTape, graph: WholeGraph) -> None:
        self.tape, self.graph = tape, graph

    def _view_of(self, tensor: Any) -> View:
        view = self.tape.view(tensor)
        return view if view.shape else view.inserted(0, 1)

    def _tensor_of_next_node(self, like: Any, dtype: str) -> Any:
        buffer = Buffer(
            like.numel() * (1 + like.is_complex()), dtype, node=len(self.graph.nodes) + 1
        )
        return self.tape.tensor_over(buffer, like.shape, like.dtype)

    def take_input(self, site: dict[str, Any], real: Any) -> Any:
        is_float = real.is_floating_point() or real.is_complex()
        tensor = self._tensor_of_next_node(real, "engine" if is_float else self.tape.dtype_of(real))
        self.graph.add_input(site, self._view_of(tensor))
        return tensor

    def cut(self, site: dict[str, Any], tensor: Any) -> Any:
        view = self._view_of(self.tape.without_values(tensor))
        replacement = self._tensor_of_next_node(tensor, view.buffer.dtype)
        self.graph.add(site, view)
        return replacement
