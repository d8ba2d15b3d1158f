"""Records a model of transformers that is more than a causal decoder of text, call by call."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch
import transformers
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.dump import Dump
from lockstep.patching import wrapped
from lockstep.path_sites import PathWatcher, Tapped, outputs_of
from lockstep.recorders.torch_inputs import CACHES, other_tensors
from lockstep.recorders.torch_taps import as_array, precision_of

_TOWERS = ("get_image_features", "get_video_features", "get_audio_features", "get_text_features")
# They say what is returned or cached, and not what is computed.
_NO_INPUTS = {
    *CACHES,
    *"use_cache cache_position logits_to_keep return_dict output_attentions".split(),
    *"output_hidden_states mm_encoder_outputs".split(),
}


def is_a_causal_decoder(model: Any) -> bool:
    """Whether it can be judged token by token, as long as it is given only text."""
    kind, config = type(model.config), model.config
    if not kind.__module__.startswith("transformers."):  # an architecture of its user's own
        has_a_head = hasattr(model, "lm_head") or type(model).__name__.endswith("ForCausalLM")
        return (has_a_head or model.can_generate()) and not config.is_encoder_decoder
    is_listed = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    is_an_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", True
    )
    has_another_head = model.base_model is not model and not (
        model.can_generate() or type(model).__name__.endswith("ForCausalLM")
    )
    return is_listed and not (config.is_encoder_decoder or is_an_encoder or has_another_head)


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str) or (
        isinstance(value, list | tuple) and all(map(_is_plain, value))
    )


class CallRecorder:
    """Of a causal decoder, it takes over the dump only if the first call has more than text."""

    def __init__(self, model: Any, dump: Dump, undo: ExitStack) -> None:
        self.model, self.dump, self.undo = model, dump, undo
        self.watcher = PathWatcher(model, self._keep)
        self.call: dict[str, Any] | None = None  # of the step that is going on
        self.steps_of_caches = WeakIdKeyDictionary()
        # The latest step of a tower alone, and what it gave.
        self.of_tower: tuple[int, Any] | None = None
        self.followed: set[type] = set()

    def attach(self, take_over: Callable[[], None] | None) -> None:
        """take_over() stops the recorder of tokens, if there is one."""
        self.take_over = take_over
        entries = [(self.model, "forward", "forward")]
        if self.model.config.is_encoder_decoder and hasattr(self.model, "get_encoder"):
            entries.append((self.model.get_encoder(), "forward", "encoder"))
        owners = {id(one): one for one in (self.model, self.model.base_model)}.values()
        entries += [(one, name, name) for one in owners for name in _TOWERS if hasattr(one, name)]
        for owner, method, name in entries:
            self.undo.enter_context(
                wrapped(owner, method, partial(self._step, name, getattr(owner, method)))
            )
        if take_over is None:
            self.begin()

    def wants(self, given: dict[str, Any]) -> bool:
        return self.dump.step < 0 and any(other_tensors(self.model, given))

    def begin(self) -> None:
        if self.take_over:
            self.take_over()
        self.dump.is_of_calls = True
        classes = (
            one for one in type(self.model).__mro__ if one.__module__.startswith("transformers")
        )
        name = next(classes).__name__
        self.dump.meta["class"] = type(self.model).__name__ if "PreTrained" in name else name
        self.watcher.attach(self.undo)

    def _keep(self, tapped: Tapped) -> Any:
        is_skipped = any(f"{tapped.module}.".startswith(f"{one}.") for one in self.dump.skip)
        if self.call is not None and tapped.is_new and not is_skipped:
            self.dump.save(tapped.name, as_array(tapped.tensor))
        return tapped.tensor

    def _step(self, name: str, method: Any, run: Any, *arguments: Any, **named: Any) -> Any:
        given = dict(zip(signature(method).parameters, arguments, strict=False)) | named
        if not self.dump.is_of_calls and self.dump.step < 0 and name != "forward":
            self.begin()
        if self.call is not None or not self.dump.is_of_calls:
            return run(*arguments, **named)
        self.dump.open_call()
        self.dump.meta["precision"] = precision_of(self.model, self.dump.meta["precision"])
        self.watcher.calls.clear()
        self.call = call = {"function": name} | self._links_of(name, given)
        try:
            call |= self._save_inputs(given)
            result = run(*arguments, **named)
        finally:
            self.call = None
        self._finish(name, call, given, result)
        return result

    def _links_of(self, name: str, given: dict[str, Any]) -> dict[str, int]:
        """Which step this one goes on from, and with how many tokens in its cache."""
        if name != "forward":  # the towers for images and video run one after the other
            step, other = self.of_tower or (-2, name)
            follows = name != "encoder" and step == self.dump.step - 1 and other != name
            return {"continues": step} if follows else {}
        cache: Any = next((given[key] for key in CACHES if given.get(key) is not None), None)
        cached = int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0
        encoded = given.get("encoder_outputs")
        if cached > 0:
            if cache not in self.steps_of_caches:
                raise ValueError("the cache holds tokens from before lockstep.record began")
            given.pop("encoder_outputs", None)
            return {"continues": self.steps_of_caches[cache], "cached": cached}
        if encoded is not None:
            given["encoder_outputs"] = encoded[0]
        is_ours = self.of_tower and (
            any((given.get("mm_encoder_outputs") or {}).values())
            or (
                isinstance(self.of_tower[1], torch.Tensor)
                and encoded is not None
                and torch.equal(encoded[0], self.of_tower[1])
            )
        )
        if not (is_ours and self.of_tower):
            if any((given.get("mm_encoder_outputs") or {}).values()):
                raise ValueError("mm_encoder_outputs are from before lockstep.record began")
            return {"cached": 0}
        given.pop("encoder_outputs", None)
        return {"continues": self.of_tower[0], "cached": 0}

    def _save_inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        inputs, settings = [], {}
        for name, value in given.items():
            if value is None or name in _NO_INPUTS:
                continue
            if isinstance(value, torch.Tensor):
                inputs.append(name)
                self.dump.save(name, as_array(self.watcher.note_seen(value)))
            elif _is_plain(value):
                settings[name] = value
            else:
                raise ValueError(
                    f"lockstep.record cannot store the {type(value).__name__} in {name}"
                )
        return {"inputs": inputs, "arguments": settings}

    def _finish(self, name: str, call: dict[str, Any], given: dict[str, Any], result: Any) -> None:
        outputs = outputs_of(result)
        if name != "forward":
            self.of_tower = (
                self.dump.step,
                next(iter(outputs.values())) if name == "encoder" else name,
            )
        for key, tensor in outputs.items():
            if key not in self.dump.skip and key not in call["inputs"]:
                self.dump.save(key, as_array(tensor))
        for source in (given, result if isinstance(result, dict) else {}):
            for cache in (
                source[key] for key in CACHES if hasattr(source.get(key), "get_seq_length")
            ):
                self._follow(cache)
        call["calls"] = dict(self.watcher.calls)
        self.dump.save_call(call)
        self.dump.finish_step()

    def _follow(self, cache: Any) -> None:
        self.steps_of_caches[cache] = self.dump.step
        if (kind := type(cache)) not in self.followed and hasattr(kind, "reorder_cache"):
            self.followed.add(kind)
            self.undo.enter_context(wrapped(kind, "reorder_cache", self._refuse_beams))

    def _refuse_beams(self, reorder: Any, cache: Any, *arguments: Any) -> Any:
        if cache in self.steps_of_caches:
            raise ValueError(
                "lockstep.record follows beams only in a decoder of text; give num_beams=1"
            )
        return reorder(cache, *arguments)
