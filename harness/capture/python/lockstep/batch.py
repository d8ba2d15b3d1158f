"""A forward call on a rectangle of ids: a sequence in each line, with padding anywhere."""

from typing import Any

import numpy as np

from lockstep.dump import Dump, Request


class Batch:
    """It lasts over the steps, and follows which sequence each line of the cache holds."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.keys: list[int] = []  # by line
        self.is_real: Any = np.ones((1, 1), bool)  # of this step's ids
        self._sources: list[int] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the step is one sequence without padding, whose tensors need no change."""
        return len(self.keys) == 1 and bool(self.is_real.all())

    @property
    def lines(self) -> int:
        """That the cache has now."""
        return len(self._sources or self.keys)

    def take_lines(self, lines: Any) -> None:
        """The cache has been reordered, cut down or repeated: line i holds what lines[i] held."""
        held = self._sources or self.keys
        self._sources = [held[line] for line in lines]

    def start_step(self, tokens: Any, cached: int, mask: Any = None, positions: Any = None) -> None:
        """`cached` counts the padding too. The mask is 0 at padding, and may cover the cache."""
        lines, width = tokens.shape
        mask = np.ones((lines, cached + width), bool) if mask is None else np.asarray(mask) != 0
        self.is_real = mask[:, mask.shape[1] - width :]
        past = mask[:, : mask.shape[1] - width]
        before = past.sum(1) if past.shape[1] == cached else np.full(lines, cached)
        sources = self._assign_keys(lines, is_fresh=cached == 0)
        requests = [
            Request(key, int(count), int(rows), source)
            for key, count, rows, source in zip(
                self.keys, before, self.is_real.sum(1), sources, strict=True
            )
        ]
        if positions is None and not mask.all():
            positions = cached + np.arange(width)  # the model then counts the padding too
        if positions is not None:
            positions = np.broadcast_to(positions, tokens.shape)[self.is_real]
        self.dump.start_step(tokens[self.is_real], requests, positions)

    def start_packed_step(self, tokens: Any, positions: Any) -> None:
        """One line, in which a sequence starts at each position 0."""
        sizes = np.diff([*np.flatnonzero(positions == 0), len(tokens)])
        self.keys, self._sources = list(range(len(sizes))), None
        self.is_real = np.ones((1, len(tokens)), bool)
        requests = [Request(key, 0, int(rows)) for key, rows in enumerate(sizes)]
        self.dump.start_step(tokens, requests, positions)

    def _assign_keys(self, lines: int, is_fresh: bool) -> list[int]:
        """Returns each line's source. The first line from a sequence goes on as that sequence."""
        sources, self._sources = self._sources or self.keys, None
        if is_fresh or not sources:
            self.keys = list(range(lines))
            return self.keys
        if len(sources) != lines:
            raise ValueError(
                f"the cache held {len(sources)} sequences and now has {lines}, "
                "and lockstep.record has not seen which"
            )
        known = len(self.dump.lengths)
        free = iter([*sorted({*self.keys} - {*sources}), *range(known, known + lines)])
        self.keys = [
            source if sources.index(source) == line else next(free)
            for line, source in enumerate(sources)
        ]
        return sources

    def rows_of(self, values: Any) -> Any:
        """With the step's real rows as its first axis, or None if it has no rows."""
        lines, width = self.is_real.shape
        if values.shape[:1] == (lines * width,) and values.shape[:2] != (lines, width):
            return values[self.is_real.ravel()]
        if values.shape[:1] != (lines,) or width not in values.shape[1:]:
            return None
        return np.moveaxis(values, values.shape.index(width, 1), 1)[self.is_real]

    def keep(self, name: str, values: Any) -> None:
        rows = values if self.is_plain else self.rows_of(values)
        if rows is not None:
            self.dump.keep(name, rows)

    def save_logits(self, values: Any) -> None:
        """They are of each line's last ids."""
        lines, width = self.is_real.shape
        values = values.reshape(lines, -1, values.shape[-1])
        last = slice(width - values.shape[1], None)
        rows = self.is_real.cumsum().reshape(lines, width) - 1
        if (is_real := self.is_real[:, last]).any():
            self.dump.save_logits(values[is_real], rows[:, last][is_real])
