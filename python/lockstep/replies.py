"""The ids that the user receives, and the rows that they were chosen from."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.dump import Dump

Settings = dict[str, Any]  # of a sampler, as meta.json has them
_NOTHING_CHOSEN = -1


@dataclass
class Choice:
    step: int
    row: int  # within the step
    token: int
    scores: Any = None  # what a processor that cannot be reproduced made of the logits


@dataclass
class Reply:
    """One without choices stands for a sampler that cannot be followed."""

    settings: Settings
    choices: list[Choice] = field(default_factory=list)
    prompt: list[int] = field(default_factory=list)  # as the user sent it, if that is known


class Replies:
    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.all: list[Reply] = []

    def start(self, settings: Settings) -> Reply:
        self.all.append(reply := Reply(settings))
        return reply

    def save(self) -> None:
        if not self.all:
            return
        usual = self.dump.meta["sampling"] = self.all[0].settings
        self.dump.meta["generations"] = [
            {"rows": [[one.step, one.row] for one in reply.choices]}
            | ({} if reply.settings == usual else {"sampling": reply.settings})
            | ({"prompt": reply.prompt} if reply.prompt else {})
            for reply in self.all
        ]
        by_step: dict[int, dict[int, Choice]] = defaultdict(dict)
        for choice in (one for reply in self.all for one in reply.choices):
            by_step[choice.step][choice.row] = choice
        for step, choices in by_step.items():
            self._save_step(step, choices)

    def _save_step(self, step: int, choices: dict[int, Choice]) -> None:
        ends = self.dump.ends[step]
        rows = ends if choices.keys() <= {*ends} else range(ends[-1] + 1)
        ids = [choices[row].token if row in choices else _NOTHING_CHOSEN for row in rows]
        np.save(self.dump.file_of("sampled", step), ids)
        scores = [choices[row].scores for row in sorted(choices)]
        if all(one is not None for one in scores):
            np.save(self.dump.file_of("sampled.scores", step), np.stack(scores))
