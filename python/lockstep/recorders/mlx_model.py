"""Records an MLX model, such as those of mlx-lm."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten

from lockstep.batch import Batch
from lockstep.dump import Dump, coarsest_precision
from lockstep.recorders.mlx_batches import MlxBatches, batch_cache_in
from lockstep.recorders.mlx_sampling import SamplingWatcher
from lockstep.recorders.whole_calls import finish_call, start_call, takes_whole_tensors

_IS_COMPILED = "the model is being compiled; give lockstep.record a module that calls the result"


def _as_array(values: Any) -> Any:
    return np.array(values.astype(mx.float32) if values.dtype == mx.bfloat16 else values)


def _arrays_among(values: Any) -> list[Any]:
    return [_as_array(one) for _, one in tree_flatten([values]) if isinstance(one, mx.array)]


def _is_module(thing: Any) -> bool:
    """A compiled module passes for one with isinstance, but is a function."""
    return issubclass(type(thing), Module)


def _offset_of(cache: Any) -> int | None:
    """Of the first layer that counts its tokens. A recurrent state does not."""
    if isinstance(offset := getattr(cache, "offset", None), int):
        return offset
    parts = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", ())
    return next((found for part in parts if (found := _offset_of(part)) is not None), None)


class _Recorder:
    def __init__(self, model: Any, dump: Dump, undo: ExitStack) -> None:
        self.dump, self.batch = dump, Batch(dump, undo)
        self.sampling = SamplingWatcher(model, self.batch)
        self.sampling.attach(undo)
        self.turn = threading.RLock()  # threads that call the same model make one step each
        self.batches = MlxBatches(self.batch)
        self.taken: list[tuple[str, Any]] | None = None  # None outside a step

    def step(self, call: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        tokens: Any = next(iter((*arguments, *named.values())), None)
        cache = named.get("cache", arguments[1] if len(arguments) > 1 else None)
        is_ids = isinstance(tokens, mx.array) and mx.issubdtype(tokens.dtype, mx.integer)
        if named.get("input_embeddings") is not None:
            raise ValueError("lockstep.record needs a model whose first input is its ids")
        if not is_ids or tokens.ndim > 2 or takes_whole_tensors(self.dump):
            start_call(self.dump, _arrays_among((arguments, named)))
            result = self.tapped(call, arguments, named, self.dump.keep)
            finish_call(self.dump, _arrays_among(result))
            return result
        try:
            ids = np.atleast_2d(np.array(tokens))
        except (ValueError, RuntimeError):
            raise ValueError(_IS_COMPILED) from None
        of_batch = batch_cache_in(cache) if isinstance(cache, list | tuple) else None
        if of_batch is not None:
            self.batches.start_step(ids, of_batch)
        else:
            cached = _offset_of(cache)
            if cached is None and self.batch.caches.lines_of(cache) is None:
                cached = 0
            self.batch.start_step(ids, cached := self.batch.switch_to(cache, cached))
            self.sampling.note_step(cached)
        result = self.tapped(call, arguments, named, self.batch.keep)
        self.batch.save_logits(_as_array(result[0] if isinstance(result, tuple) else result))
        if of_batch is not None:
            self.batches.finish_step(of_batch)
        self.dump.finish_step()
        return result

    def tapped(
        self, call: Any, arguments: Any, named: Any, keep: Callable[[str, Any], None]
    ) -> Any:
        taken: list[tuple[str, Any]] = []
        self.taken = taken
        try:
            result = call(*arguments, **named)
        finally:
            self.taken = None
        for name, values in taken:
            with suppress(ValueError, RuntimeError):  # inside a compiled function it has no values
                keep(name, _as_array(values))
        return result

    def take(self, name: str, result: Any) -> None:
        for index, one in enumerate(result if isinstance(result, tuple) else [result]):
            if self.taken is not None and isinstance(one, mx.array):
                # A copy costs nothing, and `+=` does not change it.
                self.taken.append((f"{name}.out{index}" if index else name, mx.array(one)))

    def tap(self, path: str, module: Any, undo: ExitStack) -> None:
        """MLX has no hooks, so the module becomes one of a subclass."""
        kind = type(module)
        has_weights = any(isinstance(value, mx.array) for value in module.values())

        def call(own: Any, *arguments: Any, **named: Any) -> Any:
            if not path:
                with self.turn:
                    return self.step(kind.__call__.__get__(own), arguments, named)
            if has_weights:
                self.take(f"{path}.in", arguments[:1])
            result = kind.__call__(own, *arguments, **named)
            self.take(path, result)
            return result

        object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {"__call__": call}))
        undo.callback(object.__setattr__, module, "__class__", kind)


def attach(model: Any, dump: Dump, undo: ExitStack) -> None:
    if not _is_module(model):
        raise ValueError(_IS_COMPILED)
    dtypes = {weight.dtype for _, weight in tree_flatten(model.parameters())}
    dump.meta |= {
        "backend": "MLX",
        "engine": f"mlx-lm {sys.modules['mlx_lm'].__version__}"
        if type(model).__module__.startswith("mlx_lm.")
        else f"MLX {version('mlx')}",
        "numerics": {"stepwise_activation": True},
        "device": mx.default_device().type.name,
        "precision": coarsest_precision([one for one in dtypes if mx.issubdtype(one, mx.floating)]),
    }
    recorder = _Recorder(model, dump, undo)
    for path, module in {id(one[1]): one for one in model.named_modules()}.values():
        if callable(module) and _is_module(module):
            recorder.tap(path, module, undo)
