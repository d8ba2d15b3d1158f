"""Looks at a live server's calls. Whatever goes wrong in that ends the looking, and no more."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from lockstep.patching import wrapped


class Observer:
    def __init__(self) -> None:
        self.undo = ExitStack()
        self.error = ""  # the first, in words
        self.has_ended = False

    def watch(self, owner: Any, name: str, before: Any = None, after: Any = None) -> None:
        """Shows a method's arguments to `before`, and its result and arguments to `after`."""

        def watched(method: Any, *arguments: Any, **named: Any) -> Any:
            if before is not None:
                self.guard(before, *arguments, **named)
            result = method(*arguments, **named)
            if after is not None:
                self.guard(after, result, *arguments, **named)
            return result

        if not callable(getattr(owner, name, None)):
            raise ValueError(f"Lockstep does not know this server: it has no '{name}'")
        self.undo.enter_context(wrapped(owner, name, watched))

    def guard(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> None:
        if self.has_ended:
            return
        try:
            work(*arguments, **named)
        except Exception as error:
            self.note_failure(error)
        if self.error:  # also if another thread has noted it
            with suppress(Exception):
                self.detach()

    def note_failure(self, error: Exception) -> None:
        if not self.error:
            is_plain = isinstance(error, OSError | ValueError)
            self.error = " ".join((str(error) if is_plain else repr(error)).split())
            log = logging.getLogger("lockstep")
            log.error("Lockstep has stopped recording: %s", self.error, exc_info=not is_plain)

    def detach(self) -> None:
        self.has_ended = True
        self.undo.close()
