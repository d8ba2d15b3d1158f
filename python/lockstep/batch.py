"""A forward call on a rectangle of ids: a sequence in each line, with padding anywhere."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain, count, islice
from typing import Any

import numpy as np

from lockstep.caches import Caches, Lines
from lockstep.dump import Dump, Request


class Batch:
    """It lasts over the steps, and follows which sequence each line of a cache holds."""

    def __init__(self, dump: Dump, undo: ExitStack) -> None:
        self.dump = dump
        self.caches = Caches(dump, undo)
        self.lines = Lines()  # of this step's cache
        self.is_real: Any = np.ones((1, 1), bool)  # of this step's ids
        self._axes: dict[str, int] = {}  # by tensor: the one along the ids
        self._padded_keys = 0  # in each line, if some of them are padding

    @property
    def keys(self) -> list[int]:
        return self.lines.keys

    @property
    def is_plain(self) -> bool:
        """Whether the step is one sequence without padding, whose tensors need no change."""
        return len(self.keys) == 1 and bool(self.is_real.all())

    def switch_to(self, cache: Any, cached: int | None) -> int:
        """Before a step. A cache that does not count its tokens holds all that it was fed.
        Returns their number."""
        lines = self.caches.lines_of(cache)
        if lines is None and cached != 0:  # it was made from another one
            alike = [one for one in (*self.caches.alive(), self.lines) if one.fed == cached]
            lines = alike[-1] if alike else self.lines
        self.lines = lines or Lines()
        self.caches.follow(cache, self.lines)
        return self.lines.fed if cached is None else cached

    def _unused_keys(self, number: int) -> list[int]:
        """Those of a cache that is gone are used again."""
        others = [one for one in self.caches.alive() if one is not self.lines]
        taken = {key for one in others for key in one.held}
        return list(islice((key for key in count() if key not in taken), number))

    def start_step(self, tokens: Any, cached: int, mask: Any = None, positions: Any = None) -> None:
        """`cached` counts the padding too. The mask is 0 at padding, and may cover the cache."""
        lines, width = tokens.shape
        mask = np.ones((lines, cached + width), bool) if mask is None else np.asarray(mask) != 0
        past, is_real = np.split(mask, [mask.shape[1] - width], axis=1)
        before = past.sum(1) if past.shape[1] == cached else np.full(lines, cached)
        if positions is None and not mask.all():
            positions = cached + np.arange(width)  # the model then counts the padding too
        self._padded_keys = 0 if mask.all() else mask.shape[1]
        if cached == 0 or not self.keys:
            self.lines.keys, self.lines.sources = self._unused_keys(lines), None
        self.lines.fed = cached + width
        self.start_lines(tokens, is_real, before, self.lines.held, positions)

    def start_lines(
        self,
        tokens: Any,
        is_real: Any,
        cached: Any,
        sources: Sequence[int | None],
        positions: Any = None,
    ) -> None:
        """Each line goes on from so many cached tokens of its source, or is a new sequence."""
        if len(sources) != len(tokens):
            raise ValueError(
                f"the cache held {len(sources)} sequences and now has {len(tokens)}, "
                "and lockstep.record has not seen which"
            )
        # The first line from a sequence goes on as that sequence, and a beam takes a dropped one's.
        dropped = [] if None in sources else sorted({*self.keys} - {*sources})
        free = chain(dropped, count(len(self.dump.lengths)))
        self.lines.keys = [
            source if source is not None and sources.index(source) == line else next(free)
            for line, source in enumerate(sources)
        ]
        self.is_real, self.lines.sources = is_real, None
        lines = zip(self.keys, cached, is_real.sum(1), sources, strict=True)
        requests = [Request(key, int(old), int(new), source) for key, old, new, source in lines]
        if positions is not None:
            positions = np.broadcast_to(positions, tokens.shape)[is_real]
        self.dump.start_step(tokens[is_real], requests, positions)

    def start_packed_step(self, tokens: Any, positions: Any) -> None:
        """One line, in which a sequence starts at each position 0."""
        sizes = np.diff([*np.flatnonzero(positions == 0), len(tokens)])
        self.lines.keys, self.lines.sources = self._unused_keys(len(sizes)), None
        self.lines.fed = len(tokens)
        self.is_real = np.ones((1, len(tokens)), bool)
        requests = [Request(key, 0, int(rows)) for key, rows in zip(self.keys, sizes, strict=True)]
        self.dump.start_step(tokens, requests, positions)

    def rows_of(self, name: str, values: Any) -> Any:
        """With the step's real rows as its first axis, or None if it has no rows."""
        lines, width = self.is_real.shape
        if values.shape[:1] == (lines * width,) and values.shape[:2] != (lines, width):
            return values[self.is_real.ravel()]
        if values.shape[:1] != (lines,) or width not in values.shape[1:]:
            return None
        # A step may have as many ids as there are heads, so an earlier one decides.
        axes = [axis for axis in range(1, values.ndim) if values.shape[axis] == width]
        axis = self._axes[name] if self._axes.get(name) in axes else axes[0]
        if width > 1:
            self._axes[name] = axis
        return np.moveaxis(values, axis, 1)[self.is_real]

    def row_numbers(self) -> Any:
        """For each of the step's ids, its row in the step, or -1 if it is padding."""
        return np.where(self.is_real, self.is_real.cumsum().reshape(self.is_real.shape) - 1, -1)

    def keep(self, name: str, values: Any) -> None:
        if values.ndim == 4 and values.shape[2:] == (self.is_real.shape[1], self._padded_keys):
            return  # scores, whose columns are no positions
        rows = values if self.is_plain else self.rows_of(name, values)
        if rows is not None:
            self.dump.keep(name, rows)

    def save_logits(self, values: Any) -> None:
        """They are of each line's last ids."""
        lines, width = self.is_real.shape
        values = values.reshape(lines, -1, values.shape[-1])
        last = slice(width - values.shape[1], None)
        if (is_real := self.is_real[:, last]).any():
            self.dump.save_logits(values[is_real], self.row_numbers()[:, last][is_real])
