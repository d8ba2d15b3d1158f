"""Records what transformers' generate chooses, and by which settings."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np

from lockstep.batch import Batch
from lockstep.recorders.torch_taps import as_array

# By a processor's class: its setting, in the order in which Lockstep applies them.
_SETTINGS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_NOTHING_CHOSEN = -1


def _settings_of(config: Any, processors: Any) -> dict[str, Any]:
    """Any key but those four tells Lockstep that it cannot reproduce the scores."""
    settings: dict[str, Any] = {} if config.do_sample else {"temperature": 0}
    names = [type(one).__name__ for one in processors]
    is_in_order = [name for name in _SETTINGS if name in names] == [
        name for name in names if name in _SETTINGS
    ]
    for name, processor in zip(names, processors, strict=True):
        keeps_more = getattr(processor, "min_tokens_to_keep", 1) > 1
        if name in _SETTINGS and config.do_sample and is_in_order and not keeps_more:
            settings[_SETTINGS[name]] = getattr(processor, _SETTINGS[name])
        else:
            settings[name] = True
    return settings


class SamplingWatcher:
    def __init__(self, model: Any, batch: Batch) -> None:
        self.model, self.batch, self.dump = model, batch, batch.dump
        self.is_finished: Any = None  # by line
        self.has_returned = False

    def attach(self, undo: ExitStack) -> None:
        if not hasattr(self.model, "_get_stopping_criteria"):
            return
        get_processors = self.model._get_logits_processor
        get_criteria = self.model._get_stopping_criteria
        chooses_one_by_one = False

        def processors_for(generation_config: Any, *rest: Any, **named: Any) -> Any:
            nonlocal chooses_one_by_one
            processors = get_processors(generation_config, *rest, **named)
            mode = generation_config.get_generation_mode().value
            chooses_one_by_one = mode in ("greedy_search", "sample")
            settings = _settings_of(generation_config, processors)
            self._state(settings if chooses_one_by_one else {mode: True})
            return processors

        def criteria_for(*arguments: Any, **named: Any) -> Any:
            criteria = get_criteria(*arguments, **named)
            self.is_finished = None
            return self._watching(criteria) if chooses_one_by_one else criteria

        undo.enter_context(patch.object(self.model, "_get_logits_processor", processors_for))
        undo.enter_context(patch.object(self.model, "_get_stopping_criteria", criteria_for))

    def _state(self, settings: dict[str, Any]) -> None:
        earlier = self.dump.meta.setdefault("sampling", settings)
        if earlier != settings:
            earlier["several settings"] = True
        self.dump.save_meta()

    def _watching(self, criteria: Any) -> Any:
        """They are asked after each choice, with the ids so far."""
        kind = type(criteria)

        def ask(own: Any, ids: Any, *rest: Any, **named: Any) -> Any:
            has_ended = kind.__call__(own, ids, *rest, **named)
            self._keep(as_array(ids[:, -1]), as_array(has_ended))
            return has_ended

        return type(kind.__name__, (kind,), {"__call__": ask})(criteria)

    def _keep(self, chosen: Any, has_ended: Any) -> None:
        is_real = self.batch.is_real
        if len(chosen) != len(is_real) or self.dump.step < 0:
            return
        was_finished = np.zeros(len(chosen), bool) if self.is_finished is None else self.is_finished
        # A sequence that has ended is fed padding, and one padded on the right is read from that.
        chosen = np.where(was_finished | ~is_real[:, -1], _NOTHING_CHOSEN, chosen)
        self.is_finished = was_finished | has_ended
        self.dump.save("sampled", chosen[is_real.any(1)])
        self.has_returned = bool(self.is_finished.all())

    def before_step(self, goes_on: bool) -> None:
        """After generate has returned, the caller need not feed its last choice."""
        if self.has_returned and goes_on:
            self.dump.file_of("sampled").unlink()
        self.has_returned = False
