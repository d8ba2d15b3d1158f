"""What mutated source calls, under the name `mutant`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def _span(size: int, begin: float, end: float) -> tuple[int, int]:
    """The start and length of that share of an axis; never empty."""
    first = min(int(size * begin), size - 1)
    return first, max(1, int(size * end) - first)


class Mutant:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.step, self.cached, self.rows = -1, 0, 0
        self.cache: Any = None
        self.earlier: Any = None

    def start_step(self, _model: Any, arguments: Any, named: dict[str, Any]) -> None:
        self.step += 1
        self.cached += self.rows
        self.rows = arguments[0].shape[1]
        self.cache = next((one for one in named.values() if hasattr(one, "layers")), None)

    def only(self, right: Any, wrong: Any, axis: int, begin: float, end: float) -> Any:
        span = _span(right.shape[axis], begin, end)
        result = right.clone()
        result.narrow(axis, *span).copy_(wrong.narrow(axis, *span))
        return result

    def function(self, name: str) -> Any:
        return _FUNCTIONS.get(name) or getattr(torch, name, None) or getattr(functional, name)

    def weight(self, path: str) -> Any:
        return self.model.get_parameter(path)

    def like(self, module: Any, path: str) -> Callable[..., Any]:
        """The other's weights in this module, so that the recorder still sees this one run."""
        weights = dict(self.model.get_submodule(path).named_parameters())
        return lambda *given, **named: torch.func.functional_call(module, weights, given, named)

    def zeroed(self, x: Any, axis: int, begin: float, end: float) -> Any:
        return self.only(x, torch.zeros_like(x), axis, begin, end)

    def part(self, x: Any, axis: int, begin: float, end: float) -> Any:
        return x.narrow(axis, *_span(x.shape[axis], begin, end))

    def reordered(self, x: Any, axis: int, order: str) -> Any:
        size = x.shape[axis]
        indices = torch.arange(size)
        orders = {
            "reversed": indices.flip(0),
            "rolled": indices.roll(1),
            "halves swapped": indices.roll(size // 2),
            "evens first": torch.cat([indices[::2], indices[1::2]]),
            "pairs swapped": (indices ^ 1).clamp(max=size - 1),
            "previous": (indices - 1).clamp(min=0),
            "first": indices * 0,
        }
        return x.index_select(axis, orders[order])

    def of_last_step(self, x: Any) -> Any:
        earlier, self.earlier = self.earlier, x.clone()
        return earlier if earlier is not None and earlier.shape == x.shape else x

    def rounded(self, x: Any, to: str, scaled_by: str) -> Any:
        values = x.float()
        largest = values.abs().amax(-1, keepdim=True) if scaled_by == "row" else values.abs().max()
        scale = largest.clamp(min=1e-12) / (127 if to == "int8" else 448)
        levels = values / scale if scaled_by != "nothing" else values
        levels = levels.round() if to == "int8" else levels.to(torch.float8_e4m3fn).float()
        return (levels * scale if scaled_by != "nothing" else levels).to(x.dtype)

    def _slots(self, held: int, positions: Sequence[int], fed: int | None = None) -> dict[int, int]:
        """By position, for those of earlier steps. A sliding cache has dropped the oldest."""
        dropped = (self.cached + self.rows if fed is None else fed) - held
        return {one: one - dropped for one in positions if dropped <= one < self.cached}

    def without_keys(self, scores: Any, positions: range) -> Any:
        scores = scores.clone()
        slots = list(self._slots(scores.shape[-1], positions).values())
        scores[..., slots] = torch.finfo(scores.dtype).min
        return scores

    def _overwritten(self, x: Any, positions: range, other: Any, slots: dict[int, int]) -> Any:
        result = x.clone()
        for position, slot in self._slots(x.shape[2], positions).items():
            if position in slots:
                result[:, :, slot] = other[:, :, slots[position]]
        return result

    def cache_zeroed(self, x: Any, positions: range) -> Any:
        slots = self._slots(x.shape[2], positions)
        return self._overwritten(x, positions, torch.zeros_like(x), slots)

    def cache_of_positions(self, x: Any, positions: range, shift: int) -> Any:
        slots = self._slots(x.shape[2], [one + shift for one in positions])
        return self._overwritten(x, positions, x, {at - shift: one for at, one in slots.items()})

    def cache_of_other_sequence(self, x: Any, positions: range) -> Any:
        return self._overwritten(x, positions, x.flip(0), self._slots(x.shape[2], positions))

    def cache_of_layer(self, x: Any, positions: range, layer: int, what: str) -> Any:
        if not self.cached:
            return x
        held = self.cache.layers[layer]
        other = getattr(held, what)
        slots = self._slots(other.shape[2], positions, int(held.get_seq_length()))
        return self._overwritten(x, positions, other, slots)

    def state_reset(self, state: Any, steps: range) -> Any:
        return state.zero_() if state is not None and self.step in steps else state

    def state_stale(self, state: Any, steps: range) -> Any:
        """The step before has not stored its state."""
        if state is None:
            return None
        if self.step in steps and self.earlier is not None:
            state.copy_(self.earlier)
        self.earlier = state.clone()
        return state
