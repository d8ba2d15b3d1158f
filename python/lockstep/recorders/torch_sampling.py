"""Records the ids that transformers' generate gives the user, and by which settings."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.batch import Batch
from lockstep.patching import wrapped
from lockstep.recorders.torch_processors import Prompt, settings_of
from lockstep.recorders.torch_taps import as_array
from lockstep.replies import Choice, Replies, Reply, Settings

_FOLLOWED_MODES = ("greedy_search", "sample", "assisted_generation")


@dataclass
class _Step:
    number: int
    rows: Any  # by line and column, or -1
    cached: int


class _Generation:
    """One call of generate, with a reply for each line."""

    def __init__(self, settings: Settings, width: int) -> None:
        self.settings, self.speculates = settings, False
        self.prompt_width = self.width = width
        self.replies: list[Reply] = []
        self.has_ended: Any = False  # by line
        self.ids: Any = None  # as last seen
        # A processor may run the model again, so they say which step they were given.
        self.scored_step: _Step | None = None
        self.scores: list[Any] = []

    def take(self, ids: Any, has_ended: Any, step: _Step) -> None:
        step = self.scored_step or step
        first = step.rows.shape[1] - 1
        if self.speculates:  # drafts follow the last id that is known
            first = self.width - 1 - step.cached if self.width == self.prompt_width else 0
        for line in np.flatnonzero(~np.broadcast_to(self.has_ended, len(ids))):
            for index, token in enumerate(ids[line, self.width :].tolist()):
                scores = self.scores[index][line] if self.scores else None
                if (row := int(step.rows[line, first + index])) >= 0:  # not padded on the right
                    self.replies[line].choices.append(Choice(step.number, row, token, scores))
        self.width, self.ids, self.has_ended = ids.shape[1], ids, self.has_ended | has_ended

    def take_result(self, result: Any) -> None:
        """What is returned counts, should it differ from what the loop had."""
        returned = as_array(getattr(result, "sequences", result))
        prompt = slice(self.prompt_width)
        if self.ids is None or not np.array_equal(returned[:, prompt], self.ids[:, prompt]):
            return
        for reply, ids, own in zip(self.replies, returned, self.ids, strict=True):
            for place, choice in enumerate(reply.choices, self.prompt_width):
                if place < len(ids) and choice.token == own[place]:
                    choice.token = int(ids[place])


class SamplingWatcher:
    def __init__(self, model: Any, batch: Batch) -> None:
        self.model, self.batch, self.replies = model, batch, Replies(batch.dump)
        self.own = threading.local()  # each thread's latest `step` and `generation`

    def attach(self, undo: ExitStack) -> None:
        if not hasattr(self.model, "_get_stopping_criteria"):
            return
        undo.callback(self.replies.save)
        undo.enter_context(wrapped(self.model, "generate", self._generate))
        undo.enter_context(wrapped(self.model, "_get_logits_processor", self._processors))
        undo.enter_context(wrapped(self.model, "_get_stopping_criteria", self._criteria))
        undo.enter_context(wrapped(self.model, "_get_candidate_generator", self._drafter))

    def note_step(self, cached: int) -> None:
        self.own.step = _Step(self.batch.dump.step, self.batch.row_numbers(), cached)

    def _generate(self, generate: Any, *arguments: Any, **named: Any) -> Any:
        outer = vars(self.own).pop("generation", None)  # a model may be its own assistant
        self.own.is_custom = named.get("custom_generate") is not None
        try:
            result = generate(*arguments, **named)
            if "generation" not in vars(self.own):
                self.replies.start({"a loop of its own": True})
            elif self.own.generation is not None:
                self.own.generation.take_result(result)
            return result
        finally:
            self.own.generation, self.own.is_custom = outer, False

    def _processors(self, make: Any, generation_config: Any, *rest: Any, **named: Any) -> Any:
        config, processors = generation_config, make(generation_config, *rest, **named)
        self.own.generation = None
        if getattr(config, "is_assistant", False):
            return processors
        mode, width = config.get_generation_mode().value, named.get("input_ids_seq_length")
        if getattr(self.own, "is_custom", False) or width is None:
            mode = "a loop of its own"
        elif getattr(config, "assistant_ensemble_weight", None) is not None:
            mode = "assistant_ensemble_weight"
        if mode not in _FOLLOWED_MODES or width is None:
            self.replies.start({mode: True})
            return processors
        mask = (named.get("model_kwargs") or {}).get("attention_mask")
        is_padded = mask is not None and not bool(mask.all())
        settings, opaque = settings_of(processors, Prompt(width, is_padded))
        settings |= {} if config.do_sample else {"temperature": 0}
        self.own.generation = _Generation(settings, width)
        if opaque:
            self._tap_scores(processors, opaque, self.own.generation)
        return processors

    def _tap_scores(self, processors: Any, opaque: int, generation: _Generation) -> None:
        def note_step(_ids: Any, scores: Any) -> Any:
            step = getattr(self.own, "step", None)
            if generation.scored_step is not step:  # any earlier calls were for drafts
                generation.scored_step, generation.scores = step, []
            return scores

        def keep(_ids: Any, scores: Any) -> Any:
            generation.scores.append(as_array(scores).copy())
            return scores

        processors.insert(opaque, _Tap(keep))
        processors.insert(0, _Tap(note_step))

    def _drafter(self, make: Any, *arguments: Any, **named: Any) -> Any:
        if (generation := getattr(self.own, "generation", None)) is not None:
            generation.speculates = True
        return make(*arguments, **named)

    def _criteria(self, make: Any, *arguments: Any, **named: Any) -> Any:
        """They are asked after each choice, with the ids so far."""
        criteria = make(*arguments, **named)
        kind, generation = type(criteria), getattr(self.own, "generation", None)
        if generation is None:
            return criteria

        def ask(own: Any, ids: Any, *rest: Any, **named: Any) -> Any:
            has_ended = kind.__call__(own, ids, *rest, **named)
            if self.batch.dump.is_of_calls:
                return has_ended
            if not generation.replies:
                generation.replies = [self.replies.start(generation.settings) for _ in ids]
            generation.take(as_array(ids), as_array(has_ended), self.own.step)
            return has_ended

        return type(kind.__name__, (kind,), {"__call__": ask})(criteria)


@dataclass
class _Tap:
    """A logits processor that only looks."""

    look: Any

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self.look(input_ids, scores)
