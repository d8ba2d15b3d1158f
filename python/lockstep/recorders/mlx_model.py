"""Records an MLX model, such as those of mlx-lm."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from lockstep.batch import Batch
from lockstep.dump import Dump, coarsest_precision
from lockstep.recorders.mlx_batches import MlxBatches, batch_cache_in
from lockstep.recorders.mlx_sampling import SamplingWatcher
from lockstep.recorders.mlx_taps import Taps, as_array, is_module, keep_all, offset_of, wrap_method
from lockstep.recorders.mlx_vlm import VlmRecorder
from lockstep.recorders.whole_calls import finish_call, start_call, takes_whole_tensors

_IS_COMPILED = "the model is being compiled; give lockstep.record a module that calls the result"


def _arrays_among(values: Any) -> list[Any]:
    return [as_array(one) for _, one in tree_flatten([values]) if isinstance(one, mx.array)]


class _Recorder:
    def __init__(self, model: Any, dump: Dump, undo: ExitStack) -> None:
        self.dump, self.batch = dump, Batch(dump, undo)
        self.sampling = SamplingWatcher(model, self.batch)
        self.sampling.attach(undo)
        self.turn = threading.RLock()  # threads that call the same model make one step each
        self.batches = MlxBatches(self.batch)
        self.taps = Taps(model, undo)

    def take_turn(self, call: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        with self.turn:
            return self.step(call, arguments, named)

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
            cached = offset_of(cache)
            if cached is None and self.batch.caches.lines_of(cache) is None:
                cached = 0
            self.batch.start_step(ids, cached := self.batch.switch_to(cache, cached))
            self.sampling.note_step(cached)
        result = self.tapped(call, arguments, named, self.batch.keep)
        self.batch.save_logits(as_array(result[0] if isinstance(result, tuple) else result))
        if of_batch is not None:
            self.batches.finish_step(of_batch)
        self.dump.finish_step()
        return result

    def tapped(
        self, call: Any, arguments: Any, named: Any, keep: Callable[[str, Any], None]
    ) -> Any:
        result, taken = self.taps.run(call, arguments, named)
        keep_all(taken, keep)
        return result


def attach(model: Any, dump: Dump, undo: ExitStack) -> None:
    if not is_module(model):
        raise ValueError(_IS_COMPILED)
    dtypes = {weight.dtype for _, weight in tree_flatten(model.parameters())}
    package = type(model).__module__.partition(".")[0]
    engine = {"mlx_lm": "mlx-lm", "mlx_vlm": "mlx-vlm"}.get(package, "MLX")
    dump.meta |= {
        "backend": "MLX",
        "engine": f"{engine} {version(engine)}",
        "numerics": {"stepwise_activation": True},
        "device": mx.default_device().type.name,
        "precision": coarsest_precision([one for one in dtypes if mx.issubdtype(one, mx.floating)]),
    }
    if package == "mlx_vlm":
        VlmRecorder(model, dump, undo)
    else:
        wrap_method(model, "__call__", _Recorder(model, dump, undo).take_turn, undo)
