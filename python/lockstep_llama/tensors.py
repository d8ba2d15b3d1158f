"""A tensor of ggml's, while its graph is being computed."""

import ctypes
from typing import Any

import numpy as np

from lockstep_llama.library import Library
from lockstep_llama.structs import TensorFields

Shape = tuple[int, ...]  # four sizes, the innermost first

_DTYPES = {0: np.float32, 1: np.float16, 26: np.int32}  # by ggml's number
_VIEWS = {"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}
_MUST_BE_COMPUTED = 16
_USAGES = {1: "weights", 2: ""}  # of a buffer; the second is for one call's inputs and results


class Tensor:
    def __init__(self, library: Library, address: int) -> None:
        self._library = library
        self._fields = TensorFields.from_address(address)
        self.address = address
        # By name, because ggml often gives its ops new numbers.
        self.op: str = library.call.ggml_op_name(self._fields.op).decode()
        self.name: str = self._fields.name.decode(errors="replace")
        self.shape: Shape = tuple(self._fields.ne)

    @property
    def kind(self) -> str:
        """The op's name, or that of its unary or gated function."""
        return str(self._library.call.ggml_op_desc(self.address).decode())

    @property
    def type_name(self) -> str:
        return str(self._library.call.ggml_type_name(self._fields.type).decode())

    @property
    def settings(self) -> list[int]:
        return list(self._fields.op_params)

    @property
    def is_view(self) -> bool:
        return self.op in _VIEWS

    @property
    def is_computed(self) -> bool:
        is_marked = self._fields.flags & _MUST_BE_COMPUTED
        return bool(is_marked or not self._library.marks_computed_nodes)

    @property
    def is_on_cpu(self) -> bool:
        return bool(self._library.call.ggml_backend_buffer_is_host(self._fields.buffer))

    @property
    def has_cut_name(self) -> bool:
        return len(self._fields.name) + 1 >= TensorFields.name.size

    @property
    def holds(self) -> str:
        """Of a leaf: "weights", "cache", "rotation", or nothing for an input."""
        if "_rot_l" in self.name:  # a Hadamard matrix, which llama.cpp keeps like a weight
            return "rotation"
        buffer = self._fields.buffer
        usage = self._library.call.ggml_backend_buffer_get_usage
        return _USAGES.get(usage(buffer), "cache") if buffer else ""

    @property
    def sources(self) -> list["Tensor | None"]:
        addresses = list(self._fields.src)
        while addresses and not addresses[-1]:
            addresses.pop()
        return [Tensor(self._library, one) if one else None for one in addresses]

    def source(self, slot: int) -> "Tensor":
        address = self._fields.src[slot]
        assert address, f"{self.name} has no source {slot}"
        return Tensor(self._library, address)

    def place_in(self, root: "Tensor") -> tuple[int, Shape]:
        """Of a view of `root`: its offset and strides, in values."""
        call, fields = self._library.call, self._fields
        size, block = call.ggml_type_size(fields.type), call.ggml_blck_size(fields.type)
        offset = (fields.data or 0) - (root._fields.data or 0)
        strides = [stride // size * block for stride in fields.nb]
        if fields.nb[0] == size:
            strides[0] = 1
        return offset // size * block, tuple(strides)

    def values(self) -> Any:
        """As f32, with the outermost axis first, on whichever device. Empty for other types."""
        if self._fields.type not in _DTYPES or 0 in self.shape:
            return np.empty(0, np.float32)
        stored = np.empty(self._library.call.ggml_nbytes(self.address), np.uint8)
        target = stored.ctypes.data_as(ctypes.c_void_p)
        self._library.call.ggml_backend_tensor_get(self.address, target, 0, stored.size)
        dtype, strides = _DTYPES[self._fields.type], self._fields.nb[::-1]
        view: Any = np.ndarray(self.shape[::-1], dtype, stored, strides=strides)
        return np.ascontiguousarray(view, np.float32)
