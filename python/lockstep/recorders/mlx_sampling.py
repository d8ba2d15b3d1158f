"""Records the ids that mlx-lm's generators give the user, and by which settings."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from lockstep.batch import Batch
from lockstep.patching import wrapped
from lockstep.replies import Choice, Replies, Reply, Settings

_PENALTIES = ("repetition", "presence", "frequency")
_PROCESSORS = ("logit_bias", *(f"{kind}_penalty" for kind in _PENALTIES))  # in Lockstep's order
_CUTS = ("top_k", "top_p", "min_p")


def _settings_in(function: Any) -> dict[str, Any] | None:
    """mlx-lm makes closures. None if this is not one of its own."""
    is_its_own = getattr(function, "__module__", "") == "mlx_lm.sample_utils"
    if not (is_its_own and inspect.isfunction(function)):
        return None
    return dict(inspect.getclosurevars(function).nonlocals)


def _of_sampler(sampler: Any) -> Settings | None:
    own = {} if sampler is None else _settings_in(sampler)
    if not own:
        return None if own is None else {"temperature": 0}
    cuts = {
        key: value
        for method in own.get("sampling_methods", ())
        for key, value in (_settings_in(method) or {"unknown": True}).items()
    }
    if "temp" not in own or cuts.pop("min_tokens_to_keep", 1) > 1 or cuts.keys() - {*_CUTS}:
        return None
    return {"temperature": own["temp"], "temperature_last": True} | cuts


def _of_processors(processors: Any) -> Settings | None:
    settings: Settings = {}
    later = list(_PROCESSORS)
    for processor in processors:
        own = _settings_in(processor)
        if own is None or (key := processor.__name__.removesuffix("_processor")) not in later:
            return None
        del later[: later.index(key) + 1]
        if key == "logit_bias":
            settings[key] = [*zip(own["indices"].tolist(), own["values"].tolist(), strict=True)]
        else:
            window = key.replace("penalty", "context_size")
            settings |= {key: own["penalty"], window: own["context_size"] or 2**30}
    return settings


def _settings_of(sampler: Any, processors: Any, sees_all_ids: bool) -> tuple[Settings, bool]:
    """And whether the scores are needed. A penalty is reproduced if it sees the whole sequence."""
    settings = _of_sampler(sampler)
    if settings is None:
        return {"a function of its own": True}, False
    reproduced = _of_processors(processors or ()) if sees_all_ids or not processors else None
    if reproduced is None:
        return settings | {"logits_processors": True}, True
    return settings | reproduced | {"rounds_logprobs": True}, False


def _scores_in(logprobs: Any) -> Any:
    return np.array(logprobs.astype(mx.float32)).ravel()


class SamplingWatcher:
    def __init__(self, model: Any, batch: Batch) -> None:
        self.model, self.batch, self.replies = model, batch, Replies(batch.dump)
        self.own = threading.local()  # `steps`: of the generator that this thread is in
        self.of_batches: WeakKeyDictionary[Any, tuple[Reply, bool]] = WeakKeyDictionary()

    def attach(self, undo: ExitStack) -> None:
        if (module := sys.modules.get("mlx_lm.generate")) is None:
            return
        undo.callback(self.replies.save)
        for name in ("generate_step", "speculative_generate_step"):
            undo.enter_context(wrapped(module, name, self._generate))
        if hasattr(module, "GenerationBatch"):
            undo.enter_context(wrapped(module.GenerationBatch, "_step", self._step_of_batch))

    def note_step(self, cached: int) -> None:
        getattr(self.own, "steps", []).append((self.batch.dump.step, self.batch.dump.rows, cached))

    def _generate(self, generate: Any, *arguments: Any, **named: Any) -> Iterator[Any]:
        given = named | dict(zip(("prompt", "model"), arguments, strict=False))
        if given["model"] is not self.model:
            yield from generate(*arguments, **named)
            return
        steps: list[tuple[int, int, int]] = []  # number, rows, and tokens before it
        reply: Reply | None = None
        with closing(generate(*arguments, **named)) as results:
            while (result := self._next_of(results, steps)) is not None:
                speculates = len(result) > 2  # it then says whether the id was a draft
                if reply is None:
                    sees_all_ids = not speculates and steps[0][2] == 0
                    settings, needs_scores = _settings_of(
                        given.get("sampler"), given.get("logits_processors"), sees_all_ids
                    )
                    reply = self.replies.start(settings)
                step, row = self._place_of_next(reply, steps, len(given["prompt"]), speculates)
                scores = _scores_in(result[1]) if needs_scores else None
                reply.choices.append(Choice(step, row, int(result[0]), scores))
                yield result

    def _next_of(self, results: Iterator[Any], steps: list[tuple[int, int, int]]) -> Any:
        self.own.steps = steps
        try:
            return next(results, None)
        finally:
            del self.own.steps

    @staticmethod
    def _place_of_next(
        reply: Reply, steps: list[tuple[int, int, int]], prompt: int, speculates: bool
    ) -> tuple[int, int]:
        """The first id comes from the prompt's last row. Without drafts each later one has a step
        of its own, which may not be the latest. With drafts it has the next row of the latest."""
        fed = list(accumulate(rows for _, rows, _ in steps))
        first = next(index for index, total in enumerate(fed) if total >= prompt)
        if not reply.choices:
            return steps[first][0], steps[first][1] - 1 - (fed[first] - prompt)
        if not speculates:
            return steps[first + len(reply.choices)][0], 0
        last = reply.choices[-1]
        return steps[-1][0], last.row + 1 if last.step == steps[-1][0] else 0

    def _step_of_batch(self, step: Any, batch: Any) -> Any:
        result = step(batch)
        if batch.model is not self.model:
            return result
        rows = self.batch.row_numbers()[:, -1].tolist()
        for line, token in enumerate(batch._next_tokens.tolist()):
            request = batch._token_context[line]  # which lasts as long as the request does
            if request not in self.of_batches:
                sampler = (batch.samplers or [None] * len(rows))[line] or batch.fallback_sampler
                processors = (batch.logits_processors or [None] * len(rows))[line]
                fed = self.batch.dump.lengths[self.batch.keys[line]]
                settings, needs_scores = _settings_of(
                    sampler, processors, len(batch.tokens[line]) == fed
                )
                self.of_batches[request] = self.replies.start(settings), needs_scores
            reply, needs_scores = self.of_batches[request]
            scores = _scores_in(batch._next_logprobs[line]) if needs_scores else None
            reply.choices.append(Choice(self.batch.dump.step, rows[line], token, scores))
        return result
