"""Takes the tensors of a server's modules, a row for each token."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from lockstep.module_sites import has_weights, layers_of
from lockstep.recorders.torch_taps import tensors_in

Named = Iterator[tuple[str, Any]]
# A module, and what finds tensors in its arguments, and in its result and arguments.
Tap = tuple[Any, Callable[..., Named] | None, Callable[..., Named]]
# These see only the rows that are sampled from, and the recorders take the logits themselves.
OF_LOGITS = ("lm_head", "logits_processor")


def _inputs(path: str, count: int, *arguments: Any, **_: Any) -> Named:
    for index, one in enumerate(arguments[:count]):
        yield from tensors_in(f"{path}.in{index or ''}", [one])


def _results(path: str, parts: Sequence[int], result: Any, *_: Any, **_named: Any) -> Named:
    """A rank's fused product holds its share of each part, and ranks are joined side by side."""
    for name, tensor in tensors_in(path, result):
        if len(parts) > 1 and tensor.shape[-1] == sum(parts):
            yield from ((f"{name}.part{at}", one) for at, one in enumerate(tensor.split(parts, -1)))
        else:
            yield name, tensor


def _result(path: str, index: int, result: Any, *_: Any, **_named: Any) -> Named:
    yield from list(tensors_in(path, result))[index : index + 1]


def _modules_in(model: Any) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        if path and not any(name in path for name in OF_LOGITS):
            yield path, module


def taps_of_modules(model: Any) -> Iterator[Tap]:
    for path, module in _modules_in(model):
        # Q and K may be rotated by a plain function, and then show only on their way to attention.
        count = 3 if type(module).__name__.endswith("Attention") else int(has_weights(module))
        parts = getattr(module, "output_partition_sizes", ())
        yield module, partial(_inputs, path, count), partial(_results, path, parts)


def taps_of_layers(model: Any) -> Iterator[Tap]:
    """Many layers leave their last addition to the next norm, which gives the sum second."""
    layers_path, layers = layers_of(model)
    for path, module in _modules_in(model):
        if not path.startswith(layers_path) and next(module.children(), None) is None:
            yield module, None, partial(_results, path, ())
    for index, layer in enumerate(layers):
        yield layer, None, partial(_result, f"{layers_path}.{index}", 0)
        norms = [
            (name, one) for name, one in layer.named_children() if "Norm" in type(one).__name__
        ]
        for name, norm in norms[:1]:
            yield norm, None, partial(_result, f"{layers_path}.{index}.{name}", 1)


class RowAxes:
    """Finds the axis of a tensor's tokens. One that once has none is left out from then on."""

    def __init__(self) -> None:
        self._axes: dict[str, int | None] = {}
        self._calls: Counter[str] = Counter()
        self.rows = 0

    def start_pass(self, rows: int) -> None:
        self.rows = rows
        self._calls.clear()

    def rows_first(self, tensors: Named) -> Named:
        for name, tensor in tensors:
            self._calls[name] += 1
            call = f"{name}.call{earlier}" if (earlier := self._calls[name] - 1) else name
            if tensor.ndim < 2 or tensor.numel() == 0 or self._axes.get(call, 0) is None:
                continue
            if self.rows == 1:
                yield call, tensor.reshape(1, -1)
                continue
            fitting = [axis for axis, size in enumerate(tensor.shape[:-1]) if size == self.rows]
            if not fitting and len(tensor) % self.rows == 0:  # a row for each token and head
                fitting = [0]
            axis = self._axes.setdefault(call, fitting[0] if fitting else None)
            if axis in fitting:
                yield call, tensor.movedim(axis, 0).reshape(self.rows, -1)
            else:
                self._axes[call] = None
