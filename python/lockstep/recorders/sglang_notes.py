"""Adds to SGLang's own dumper what it leaves out: prompts, settings, choices and cache slots."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from lockstep.recorders.sglang_dump import NOTE
from lockstep.recorders.sglang_scheduler import Watcher, describe
from lockstep.serving.observer import Observer
from lockstep.serving.passes import Asked, Share


class Notes(Observer):
    """Stands in for a recording. It dumps one note for each pass, as JSON."""

    def __init__(self, scheduler: Any, dumper: Any) -> None:
        super().__init__()
        self._dumper = dumper
        self._source, self._meta = describe(scheduler)
        self._has_drafts = scheduler.model_worker is not scheduler.tp_worker
        self._asked: dict[str, Asked] = {}
        self._noted: set[str] = set()
        self._note: dict[str, Any] = {}
        Watcher(scheduler, self)

    def note_failure(self, error: Exception) -> None:
        super().note_failure(error)
        with suppress(Exception):
            self._dumper.dump(NOTE, json.dumps({"error": self.error}))

    def admit(self, request: str, describe: Callable[[], Asked]) -> None:
        self._asked.setdefault(request, describe())

    def records(self, request: str) -> bool:
        return request in self._asked

    def retire(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._asked.pop(request, None)
            self._noted.discard(request)

    def begin(self, _tokens: Any, _positions: Any, rows: Any, slots: Any) -> None:
        # The dumper has gone on to the next step by the time that the ids are chosen.
        self._note = {"step": self._dumper.get_state()["step"], "rows": rows}
        self._note["overwritten"] = [] if slots is None else slots.tolist()

    def keep_logits(self, _logits: Any, rows: Iterable[int]) -> None:
        self._note["logit_rows"] = list(rows)

    def end(self, shares: list[Share]) -> None:
        new = [share.request for share in shares if share.request not in self._noted]
        self._noted.update(new)
        note = self._note | {
            "source": self._source,
            "meta": self._meta,
            "has_drafts": self._has_drafts,
            "asked": {request: asdict(self._asked[request]) for request in new},
            "shares": [asdict(share) for share in shares],
        }
        self._dumper.dump(NOTE, json.dumps(note, default=np.ndarray.tolist))
