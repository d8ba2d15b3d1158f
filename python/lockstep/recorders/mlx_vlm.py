"""Records a model of mlx-vlm as a dump of calls. Its generators first turn the whole prompt, with
its images, into embeddings, and then call the language model alone."""

from contextlib import ExitStack
from inspect import signature
from typing import Any

import mlx.core as mx
import numpy as np

from lockstep.dump import Dump
from lockstep.recorders.mlx_taps import Taps, as_array, keep_all, offset_of, wrap_method


def _by_name(method: Any, arguments: Any, named: Any) -> dict[str, Any]:
    return dict(zip(signature(method).parameters, arguments, strict=False)) | dict(named)


class VlmRecorder:
    def __init__(self, model: Any, dump: Dump, undo: ExitStack) -> None:
        self.dump, self.taps = dump, Taps(model, undo)
        self.prompt: Any = None  # the ids of the latest request
        self.fed = 0  # of its tokens
        # What its first step has yet to save: inputs, and what the towers gave.
        self.inputs: dict[str, Any] = {}
        self.taken: list[tuple[str, Any]] = []
        wrap_method(model, "get_input_embeddings", self._embed, undo)
        wrap_method(model.language_model, "__call__", self._step, undo)

    def _embed(self, method: Any, arguments: Any, named: Any) -> Any:
        given = _by_name(method, arguments, named)
        if given.get("cached_image_features") is not None:
            raise ValueError("the image's features are from before lockstep.record began")
        self.inputs = {
            name: as_array(one) for name, one in given.items() if isinstance(one, mx.array)
        }
        self.prompt, self.fed = self.inputs.pop("input_ids"), 0
        if len(self.prompt) > 1 or not np.all(self.inputs.pop("mask", True)):
            raise ValueError("lockstep.record takes mlx-vlm's requests one at a time")
        result, self.taken = self.taps.run(method, arguments, named)
        return result

    def _step(self, method: Any, arguments: Any, named: Any) -> Any:
        given = _by_name(method, arguments, named)
        if self.prompt is None or (offset_of(given.get("cache")) or 0) != self.fed:
            raise ValueError("lockstep.record takes mlx-vlm's requests whole, and one at a time")
        if (embeddings := given.get("inputs_embeds")) is not None and self.fed < self.prompt.size:
            ids = self.prompt[:, self.fed : self.fed + embeddings.shape[1]]
        else:
            ids = np.array(next(iter(given.values()))).reshape(1, -1)
        self.dump.open_call()
        result, taken = self.taps.run(method, arguments, named)
        keep_all(self.taken + taken, self.dump.keep)
        for name, values in (self.inputs | {"input_ids": ids}).items():
            self.dump.save(name, values)
        self.dump.save("logits", as_array(getattr(result, "logits", result)))
        links = {"continues": self.dump.step - 1} if self.fed else {}
        self.dump.save_call(links | {"cached": self.fed})
        self.dump.finish_step()
        self.inputs, self.taken, self.fed = {}, [], self.fed + ids.size
        return result
