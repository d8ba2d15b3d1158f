"""Copies out what the modules of an MLX model take and give."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module


def as_array(values: Any) -> Any:
    return np.array(values.astype(mx.float32) if values.dtype == mx.bfloat16 else values)


def is_module(thing: Any) -> bool:
    """A compiled module passes for one with isinstance, but is a function."""
    return issubclass(type(thing), Module)


def offset_of(cache: Any) -> int | None:
    """Of the first layer that counts its tokens. A recurrent state does not."""
    if isinstance(offset := getattr(cache, "offset", None), int):
        return offset
    parts = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", ())
    return next((found for part in parts if (found := offset_of(part)) is not None), None)


def wrap_method(module: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """It calls wrapper(method, arguments, named). MLX has no hooks, so the module becomes one of a
    subclass."""
    kind = type(module)

    def method(own: Any, *arguments: Any, **named: Any) -> Any:
        return wrapper(getattr(kind, name).__get__(own), arguments, named)

    object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {name: method}))
    undo.callback(object.__setattr__, module, "__class__", kind)


class Taps:
    def __init__(self, model: Any, undo: ExitStack) -> None:
        self.taken: list[tuple[str, Any]] | None = None  # None outside a step
        for path, module in {id(one[1]): one for one in model.named_modules()}.values():
            if path and callable(module) and is_module(module):
                self._tap(path, module, undo)

    def run(self, call: Any, arguments: Any, named: Any) -> tuple[Any, list[tuple[str, Any]]]:
        """The call's result, and by name the arrays on the way to it."""
        taken: list[tuple[str, Any]] = []
        self.taken = taken
        try:
            return call(*arguments, **named), taken
        finally:
            self.taken = None

    def _take(self, name: str, result: Any) -> None:
        for index, one in enumerate(result if isinstance(result, tuple) else [result]):
            if self.taken is not None and isinstance(one, mx.array):
                # A copy costs nothing, and `+=` does not change it.
                self.taken.append((f"{name}.out{index}" if index else name, mx.array(one)))

    def _tap(self, path: str, module: Any, undo: ExitStack) -> None:
        has_weights = any(isinstance(value, mx.array) for value in module.values())

        def tapped(call: Any, arguments: Any, named: Any) -> Any:
            if has_weights:
                self._take(f"{path}.in", arguments[:1])
            result = call(*arguments, **named)
            self._take(path, result)
            return result

        wrap_method(module, "__call__", tapped, undo)


def keep_all(taken: list[tuple[str, Any]], keep: Callable[[str, Any], None]) -> None:
    for name, values in taken:
        with suppress(ValueError, RuntimeError):  # inside a compiled function it has no values
            keep(name, as_array(values))
