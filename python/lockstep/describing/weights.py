"""Says where in the checkpoint a weight's values are, however transformers moved them."""

from itertools import product
from math import inf, prod
from typing import Any

from lockstep.describing.views import Buffer, View, origin


class Weights:
    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self._indices: dict[Buffer, int] = {}
        self._verdicts: dict[Buffer, bool] = {}

    def holds(self, buffer: Buffer) -> bool:
        """Whether it is nothing but copies of the checkpoint's values."""
        if buffer not in self._verdicts:
            self._verdicts[buffer] = False
            writes = buffer.writes
            self._verdicts[buffer] = buffer.stored is not None or (
                sum(prod(step.out.shape) for step in writes) == buffer.size
                and not (buffer.token_stride or buffer.mixes_tokens)
                and all(step.op == "copy" and self.holds(step.inputs[0].buffer) for step in writes)
            )
        return self._verdicts[buffer]

    def tensors_in(self, buffer: Buffer) -> set[Buffer]:
        """The checkpoint's tensors that it is a copy of, and that the graph so far reads."""
        if buffer.stored or not self.holds(buffer):
            return {buffer} if buffer.stored and buffer in self._indices else set()
        return set().union(*(self.tensors_in(step.inputs[0].buffer) for step in buffer.writes))

    def tensors(self) -> list[Buffer]:
        return [buffer for buffer in self._indices if buffer.stored]

    def is_rounded(self, buffer: Buffer) -> bool:
        """Whether transformers narrows it to the engine's type on its way from the checkpoint."""
        sources = [step.inputs[0].buffer for step in buffer.writes[:1]]
        return any(
            not source.stored
            and ((source.dtype, buffer.dtype) == ("f32", "engine") or self.is_rounded(source))
            for source in sources
        )

    def reference_to(self, view: View) -> dict[str, Any]:
        source = origin(view, inf)[0]
        view = source if source.shape == view.shape else view
        return {
            "weight": self.index_of(view.buffer),
            "offset": view.offset,
            "shape": view.shape,
            "strides": view.strides,
        }

    def index_of(self, buffer: Buffer) -> int:
        if buffer not in self._indices:
            copy = buffer.only_write()
            if copy and copy.inputs[0].is_whole() and copy.out.strides == copy.inputs[0].strides:
                return self.index_of(copy.inputs[0].buffer)
            self.entries.append(self._entry_of(buffer))
            self._indices[buffer] = len(self.entries) - 1
        return self._indices[buffer]

    def _entry_of(self, buffer: Buffer) -> dict[str, Any]:
        if buffer.stored:
            return {"tensor": buffer.stored[0], "shape": buffer.stored[1]}
        parts = []
        for step in buffer.writes:
            # From the target's outermost axis in: size, stride, and stride in the source.
            axes = zip(step.out.shape, step.out.strides, step.inputs[0].strides, strict=True)
            outer = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1])
            inner: list[tuple[int, int]] = []
            while outer and outer[-1][1] == prod(size for size, _ in inner):
                size, _, stride = outer.pop()
                inner.insert(0, (size, stride))
            run = self.reference_to(step.inputs[0].with_axes(inner).merged())
            if outer:  # each run has its own offset, so none may be followed further back
                source = step.inputs[0].with_axes(inner).merged()
                run = {"weight": self.index_of(source.buffer), "offset": source.offset}
                run |= {"shape": source.shape, "strides": source.strides}
            for index in product(*(range(size) for size, _, _ in outer)):
                moved = [sum(i * a[n] for i, a in zip(index, outer, strict=True)) for n in (1, 2)]
                first = step.out.offset + moved[0]
                parts.append((first, run | {"offset": run["offset"] + moved[1]}))
        return {"parts": [part for _, part in sorted(parts, key=lambda placed: placed[0])]}
