"""Wraps functions that the whole process shares, for recordings that may end in any order."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType
from typing import Any
from unittest.mock import patch

Wrapper = Callable[..., Any]  # takes the function that it wraps, and then that one's arguments

_lock = threading.Lock()
_installed: dict[tuple[int, str], tuple[list[Wrapper], ExitStack]] = {}


def _redirected(*arguments: Any, _lockstep_target: Any, **named: Any) -> Any:
    return (yield from _lockstep_target(*arguments, **named))


def _install(owner: Any, name: str, default: Any) -> tuple[list[Wrapper], ExitStack]:
    function = original = getattr(owner, name, default)
    wrappers: list[Wrapper] = []
    undo = ExitStack()

    @wraps(function)
    def through(*arguments: Any, **named: Any) -> Any:
        call = original
        for wrapper in tuple(wrappers):
            call = partial(wrapper, call)
        return call(*arguments, **named)

    if not inspect.isgeneratorfunction(function) or function.__closure__:
        undo.enter_context(patch.object(owner, name, through, create=True))
        return wrappers, undo
    # Callers import an engine's loop by name beforehand, so its code is replaced, and not the name.
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    for part, value in [
        ("__code__", _redirected.__code__),
        ("__defaults__", None),
        ("__kwdefaults__", {"_lockstep_target": through}),
    ]:
        undo.callback(setattr, function, part, getattr(function, part))
        setattr(function, part, value)
    return wrappers, undo


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper, default: Any = None) -> Iterator[None]:
    """`default` stands in for a function that the module or class does not have."""
    key = id(owner), name
    with _lock:
        if key not in _installed:
            _installed[key] = _install(owner, name, default)
        wrappers, undo = _installed[key]
        wrappers.append(wrapper)
    try:
        yield
    finally:
        with _lock:
            wrappers.remove(wrapper)
            if not wrappers:
                del _installed[key]
                undo.close()
