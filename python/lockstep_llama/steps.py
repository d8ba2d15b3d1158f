"""Divides the input into forward calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat, takewhile

from lockstep_llama import Refusal
from lockstep_llama.options import Options


@dataclass
class Step:
    """One forward call, and what happens to the cache before it."""

    tokens: list[int]
    sequences: list[int]
    forks: list[tuple[int, int, int]] = field(default_factory=list)  # sequence, source, length
    rewinds: list[tuple[int, int]] = field(default_factory=list)  # sequence, length


def _stretches(start: int, end: int, sizes: list[int]) -> Iterator[slice]:
    """The last size repeats."""
    for size in chain(sizes, repeat(sizes[-1] if sizes else end)):
        if start >= end:
            return
        yield slice(start, start + size)
        start += size


def steps_of_prompts(prompts: list[list[int]], sizes: list[int]) -> list[Step]:
    """As a server would: the prefix that all share is fed once, and then they go side by side."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)  # each keeps a row of its own
    shared = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]
    steps = []
    for own in _stretches(len(shared), max(map(len, prompts)), sizes):
        rows = [(token, number) for number, prompt in enumerate(prompts) for token in prompt[own]]
        steps.append(Step([token for token, _ in rows], [number for _, number in rows]))
    if not shared:
        return steps
    steps[0].forks = [(number, 0, len(shared)) for number in range(1, len(prompts))]
    return [Step(shared, [0] * len(shared)), *steps]


def steps_of_tokens(tokens: list[int], options: Options) -> list[Step]:
    sequences = options.sequences or [0] * len(tokens)
    if len(sequences) != len(tokens):
        raise Refusal("each token needs its sequence")
    stretches = _stretches(0, len(tokens), options.step_sizes)
    steps = [Step(tokens[own], sequences[own]) for own in stretches]
    for first in range(0, len(options.rewinds) - 2, 3):
        step, sequence, length = options.rewinds[first : first + 3]
        steps[step].rewinds.append((sequence, length))
    return steps


def count_sequences(steps: list[Step]) -> int:
    return 1 + max(max(step.sequences) for step in steps)


def is_plain(steps: list[Step]) -> bool:
    """Whether it is one sequence that only grows, so that a cache slot is a position."""
    return count_sequences(steps) == 1 and not any(step.rewinds for step in steps)
