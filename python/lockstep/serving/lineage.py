"""Follows which rows a server's cache holds, so that a request is judged by the keys that it read.

Equal ids are not enough to tell. Two requests may each compute the same prefix, with different
rounding, and a later one reads just one of them. So rows are followed by their slots in the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.serving.passes import NO_SLOT

_UNKNOWN = -1


@dataclass
class _Row:
    previous: int
    token: int
    ids: int  # a hash of its token and all before it
    sequence: int  # one that has this row


class Lineage:
    """A path is the rows of one sequence, by their numbers here."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._twins: dict[tuple[int, int, int], int] = {}
        self._by_slot = np.array([_UNKNOWN])  # its last entry serves for NO_SLOT

    def _held_in(self, slots: Any) -> Any:
        if (lacking := np.max(slots, initial=NO_SLOT) + 2 - len(self._by_slot)) > 0:
            more = np.full(lacking + len(self._by_slot), _UNKNOWN)
            self._by_slot = np.concatenate([self._by_slot, more])
        return self._by_slot[slots]

    def _put(self, slots: Any, rows: Any) -> None:
        self._held_in(slots)
        self._by_slot[slots] = rows
        self._by_slot[NO_SLOT] = _UNKNOWN

    def forget(self, slots: Any) -> None:
        self._put(np.asarray(slots, np.int64), _UNKNOWN)

    def is_replaced(self, path: Any, slots: Any) -> bool:
        """Whether the server has given a request another one's rows for the same ids. Rows for
        other ids are a fault, which shows only if the request keeps its own."""
        held = self._held_in(slots)
        others = np.flatnonzero((held != path) & (held != _UNKNOWN))
        return any(self._rows[held[at]].ids == self._rows[path[at]].ids for at in others)

    def shared_path(self, ids: Sequence[int], slots: Any) -> list[int]:
        """The recorded rows that the slots begin with, as far as those are right for the ids."""
        path: list[int] = []
        for row, token in zip(self._held_in(slots).tolist(), ids, strict=True):
            due = path[-1] if path else _UNKNOWN, token
            if row == _UNKNOWN or (self._rows[row].previous, self._rows[row].token) != due:
                break
            path.append(row)
        return path

    def sequence_with(self, row: int) -> int:
        return self._rows[row].sequence

    def extend(
        self, path: Any, sequence: int, tokens: Sequence[int], digests: Sequence[int], slots: Any
    ) -> Any:
        """Rows count as one if they have the same past and the same digest of their values."""
        added = []
        last = int(path[-1]) if len(path) else _UNKNOWN
        for token, digest in zip(tokens, digests, strict=True):
            row = self._twins.setdefault((last, token, digest), len(self._rows))
            if row == len(self._rows):
                before = 0 if last == _UNKNOWN else self._rows[last].ids
                self._rows.append(_Row(last, token, hash((before, token)), sequence))
            added.append(last := row)
        if slots is not None:
            self._put(slots, added)
        return np.concatenate([path, added]).astype(np.int64)
