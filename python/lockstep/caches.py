"""Which sequences each of an engine's caches holds, however many it has at once."""

import copy
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from lockstep.dump import Dump
from lockstep.patching import wrapped


@dataclass
class Lines:
    """Of one cache."""

    keys: list[int] = field(default_factory=list)  # the sequence in each
    sources: list[int] | None = None  # in their place, if the lines have moved since the last step
    fed: int = 0  # ids in each, with the padding

    @property
    def held(self) -> list[int]:
        return self.sources or self.keys


def _anchor_of(cache: Any) -> Any:
    """A list of layers may be built anew for each call, and takes no weak reference."""
    while isinstance(cache, list | tuple | dict) and cache:
        cache = next(iter(cache.values() if isinstance(cache, dict) else cache))
    return cache


def _plain_deep_copy(cache: Any, memo: dict[int, Any]) -> Any:
    twin = memo[id(cache)] = copy.copy(cache)
    vars(twin).update(copy.deepcopy(vars(cache), memo))
    return twin


class Caches:
    def __init__(self, dump: Dump, undo: ExitStack) -> None:
        self.dump, self.undo = dump, undo
        self._known: dict[int, tuple[weakref.ref[Any], Lines]] = {}  # by id, the latest last
        self._kinds: set[type] = set()

    def lines_of(self, cache: Any) -> Lines | None:
        reference, lines = self._known.get(id(anchor := _anchor_of(cache)), (None, None))
        return lines if reference is not None and reference() is anchor else None

    def alive(self) -> list[Lines]:
        self._known = {key: one for key, one in self._known.items() if one[0]() is not None}
        return [lines for _, lines in self._known.values()]

    def follow(self, cache: Any, lines: Lines) -> None:
        anchor = _anchor_of(cache)
        with suppress(TypeError):  # no cache, or one that can only be known by its length
            self._known.pop(id(anchor), None)
            self._known[id(anchor)] = weakref.ref(anchor), lines
            if (kind := type(anchor)) not in self._kinds and not hasattr(anchor, "dtype"):
                self._kinds.add(kind)
                self.undo.enter_context(wrapped(kind, "__deepcopy__", self._copy, _plain_deep_copy))

    def _copy(self, deep_copy: Any, cache: Any, memo: dict[int, Any]) -> Any:
        twin = deep_copy(cache, memo)
        if (lines := self.lines_of(cache)) is not None:
            keys = [self.dump.copy_sequence(key) for key in lines.held]
            self.follow(twin, Lines(keys, fed=lines.fed))
        return twin
