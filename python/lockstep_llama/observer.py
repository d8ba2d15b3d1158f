"""The callback that ggml calls before and after it computes each node."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_void_p

from lockstep_llama.library import Library
from lockstep_llama.recorder import Recorder
from lockstep_llama.tensors import Tensor

_NodeCallback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)


class Observer:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._recorder: Recorder | None = None
        self._failure: Exception | None = None  # which must not pass through llama.cpp
        self._callback = _NodeCallback(self._on_node)
        self.address = ctypes.cast(self._callback, c_void_p).value or 0

    @contextmanager
    def showing_nodes_to(self, recorder: Recorder) -> Iterator[None]:
        self._recorder = recorder
        yield
        self._recorder = None
        if self._failure:
            raise self._failure

    def _on_node(self, address: int, asks: bool, _: int) -> bool:
        if self._recorder is None or self._failure:
            return False
        try:
            tensor = Tensor(self._library, address)
            if asks:
                return tensor.is_computed and self._recorder.wants(tensor)
            self._recorder.take(tensor)
        except Exception as error:
            self._failure = error
        return self._failure is None and not self._recorder.has_enough
