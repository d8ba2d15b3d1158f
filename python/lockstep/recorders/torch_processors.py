"""Turns transformers' logits processors into a sampler's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.replies import Settings


@dataclass
class Prompt:
    width: int  # with any padding
    is_padded: bool


def _biases(one: Any, _: Prompt) -> Settings:
    return {"sequence_bias": [[list(ids), float(bias)] for ids, bias in one.sequence_bias.items()]}


def _repetition(one: Any, prompt: Prompt) -> Settings | None:
    ignored = getattr(one, "prompt_ignore_length", None)
    counts_the_real_ids = hasattr(ignored, "shape") or not (ignored or prompt.is_padded)
    return {"repetition_penalty": one.penalty} if counts_the_real_ids else None


def _least_length(length: int, one: Any, prompt: Prompt) -> Settings:
    return {"min_new_tokens": length - prompt.width, "eos_token_id": one.eos_token_id.tolist()}


def _first_bans(one: Any, prompt: Prompt) -> Settings | None:
    is_first = one.begin_index == prompt.width
    return {"begin_suppress_tokens": one.begin_suppress_tokens.tolist()} if is_first else None


def _cut(key: str) -> Callable[[Any, Prompt], Settings | None]:
    return lambda one, _: (
        None if getattr(one, "min_tokens_to_keep", 1) > 1 else {key: getattr(one, key)}
    )


# By class, in the order in which Lockstep applies them. None is what it cannot reproduce.
_READERS: dict[str, Callable[[Any, Prompt], Settings | None]] = {
    "SequenceBiasLogitsProcessor": _biases,
    "RepetitionPenaltyLogitsProcessor": _repetition,
    "NoRepeatNGramLogitsProcessor": lambda one, prompt: (
        None if prompt.is_padded else {"no_repeat_ngram_size": one.ngram_size}
    ),
    "NoBadWordsLogitsProcessor": lambda one, _: {"bad_words_ids": [*map(list, one.sequence_bias)]},
    "MinLengthLogitsProcessor": lambda one, prompt: _least_length(one.min_length, one, prompt),
    "MinNewTokensLengthLogitsProcessor": lambda one, prompt: _least_length(
        one.prompt_length_to_skip + one.min_new_tokens, one, prompt
    ),
    "SuppressTokensLogitsProcessor": lambda one, _: {
        "suppress_tokens": one.suppress_tokens.tolist()
    },
    "SuppressTokensAtBeginLogitsProcessor": _first_bans,
    "TemperatureLogitsWarper": _cut("temperature"),
    "TopKLogitsWarper": _cut("top_k"),
    "TopPLogitsWarper": _cut("top_p"),
    "MinPLogitsWarper": _cut("min_p"),
    "LogitNormalization": lambda *_: {},
}


def settings_of(processors: Any, prompt: Prompt) -> tuple[Settings, int]:
    """Those of the last processors, as far back as Lockstep reproduces them, and how many come
    before. These are opaque, and are listed by name."""
    settings: Settings = {}
    earlier = list(_READERS)
    opaque = len(processors)
    for processor in reversed(processors):
        kind = type(processor)
        if kind.__name__ not in earlier or not kind.__module__.startswith("transformers."):
            break
        own = _READERS[kind.__name__](processor, prompt)
        if own is None or any(settings.get(key, value) != value for key, value in own.items()):
            break
        settings, opaque = own | settings, opaque - 1
        del earlier[earlier.index(kind.__name__) :]
    names = [getattr(one, "__name__", type(one).__name__) for one in processors[:opaque]]
    return {f"{name}()": True for name in names} | settings, opaque
