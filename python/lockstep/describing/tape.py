"""Runs PyTorch code on tensors without values, and notes each op as steps between views."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from lockstep.describing.known_values import NotKnown, evaluate
from lockstep.describing.primitives import PRIMITIVES
from lockstep.describing.rewrites import rewrite_of
from lockstep.describing.views import Buffer, CannotDescribe, Step, View, dense, scalar

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SHAPED_BY_VALUES = {
    *("nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_consecutive"),
}


def branches_on_values() -> CannotDescribe:
    ours = (Path(__file__).parents[1], Path(torch.__file__).parent)
    frame = next(
        frame
        for frame in reversed(traceback.extract_stack())
        if not any(Path(frame.filename).is_relative_to(folder) for folder in ours)
    )
    return CannotDescribe(
        f"which ops it runs depends on its values ({Path(frame.filename).name}, line "
        f"{frame.lineno}), so it has no one graph"
    )


class Tape(TorchDispatchMode):  # type: ignore[misc]
    """Every tensor that is made under it is on the meta device."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.steps: list[Step] = []
        self.asked_for_length = False
        self._buffers: dict[int, tuple[Any, Buffer]] = {}  # by storage, which is kept alive

    @contextmanager
    def running(self, with_gradients: bool = False) -> Iterator[None]:
        with torch.set_grad_enabled(with_gradients), _Literals(self), self:
            yield

    def dtype_of(self, tensor: Any) -> str:
        if tensor.dtype in (torch.bfloat16, torch.float16):
            return "engine"
        if tensor.is_floating_point() or tensor.is_complex():
            return "f32"
        return "bool" if tensor.dtype == torch.bool else "integer"

    def view(self, tensor: Any) -> View:
        """A complex tensor has one more axis, for its two parts."""
        if not isinstance(tensor, torch.Tensor):
            return scalar(tensor)
        storage, parts = tensor.untyped_storage(), 2 if tensor.is_complex() else 1
        if storage._cdata not in self._buffers:
            size = storage.nbytes() * parts // tensor.element_size()
            self._buffers[storage._cdata] = (storage, Buffer(size, self.dtype_of(tensor)))
        strides = tuple(parts * stride for stride in tensor.stride())
        buffer = self._buffers[storage._cdata][1]
        view = View(buffer, tuple(tensor.shape), strides, parts * tensor.storage_offset())
        return view.with_axes([*view.axes, (2, 1)]) if parts == 2 else view

    def add(self, op: str, out: View, *inputs: View, note: Any = None) -> None:
        if 0 not in out.shape:
            self.steps.append(Step(op, out, inputs, len(self.steps), note))
            out.buffer.writes.append(self.steps[-1])

    def map(self, op: str, out: View, *inputs: View, note: Any = None) -> None:
        """Value by value."""
        views = [view.broadcast(out.shape).inserted(len(out.shape), 1) for view in (out, *inputs)]
        self.add(op, *views, note=note)

    def filled_from(self, source: Buffer, shape: Any, dtype: Any) -> Any:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self.map("copy", self.view(tensor), dense(source, self.view(tensor).shape))
        return tensor

    def without_values(self, item: Any) -> Any:
        is_real = isinstance(item, torch.Tensor) and not item.is_meta
        return self.literal(item, item.dtype) if is_real else item

    def literal(self, real: Any, dtype: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            parts = torch.view_as_real(real) if real.is_complex() else real
            values = tuple(parts.detach().double().flatten().tolist())
        return self.filled_from(Buffer(len(values), "f32", values=values), real.shape, dtype)

    def values_of(self, tensor: Any) -> Any:
        """For code that branches on a tensor. It may, if no weight goes into it."""
        try:
            with torch._C._DisableTorchDispatch(), torch.device("cpu"):
                view, now = self.view(tensor), len(self.steps)
                values = evaluate(view, now, self.length).to(tensor.dtype)
                at_start = evaluate(view, now, self.length, last_position=0).to(tensor.dtype)
                self.asked_for_length |= not torch.equal(values, at_start)
                return values.tolist()
        except NotKnown:
            raise branches_on_values() from None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.without_values, (args, dict(kwargs or {})))
        if any(one.name == "device" and one.kwarg_only for one in op._schema.arguments):
            kwargs["device"] = torch.device("meta")
        name = op.overloadpacket.__name__
        if name == "_local_scalar_dense":
            with torch._C._DisableTorchDispatch():
                single = args[0].reshape(())
            return self.values_of(single)
        if torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), _COMPOSITE
        ):  # such as `to`, which is a view only some of the time
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if name in _SHAPED_BY_VALUES and kwargs.get("output_size") is None:
            return self.shaped_by_values(op, args, kwargs)
        if op is torch.ops.aten.view.dtype and args[0].dtype != args[1]:
            return self.reinterpreted(*args)
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return op(*args, **kwargs)
        return self.note(op, name if name.startswith("__") else name.rstrip("_"), args, kwargs)

    def shaped_by_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise branches_on_values()

    def reinterpreted(self, tensor: Any, dtype: Any) -> Any:
        """The same bits as another type."""
        result = torch.empty_like(tensor.view(dtype))
        self.add("unknown", self.view(result), self.view(tensor), note="aten.view.dtype")
        return result

    def rewrite_of(self, op: Any, name: str, named: dict[str, Any]) -> Callable[[], Any] | None:
        return rewrite_of(op, name, named)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """One of PyTorch's functions, as the traced code calls it."""
        return function(*args, **kwargs)

    def note(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        schema = op._schema.arguments
        named = {one.name: one.default_value for one in schema}
        named |= dict(zip((one.name for one in schema), args, strict=False)) | kwargs
        # Rules are written for the form that returns its result.
        target = named.pop("out", args[0] if op._schema.is_mutable else None)
        if rewrite := self.rewrite_of(op, name, named):
            with self:
                result = rewrite()
                if result is not NotImplemented:
                    return result if target is None else target.copy_(result)
        result = op(*args, **kwargs)
        lower = PRIMITIVES.get(name)
        if lower is None or lower(self, result, *named.values()) is NotImplemented:
            inputs = [self.view(x) for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            for out in tree_leaves(result):
                if not isinstance(out, torch.Tensor):
                    raise branches_on_values()
                self.add("unknown", self.view(out), *inputs, note=f"aten.{name}")
        return result


class _Literals(TorchFunctionMode):  # type: ignore[misc]
    """Catches values on their way into and out of tensors, where no op would show them."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.tolist and args[0].is_meta:
            return self.tape.values_of(args[0])
        if function is torch.Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype} | kwargs
        if function not in (torch.tensor, torch.as_tensor) or not args:
            return self.tape.call(function, args, kwargs)
        if isinstance(args[0], torch.Tensor):
            return args[0].to(kwargs.get("dtype") or args[0].dtype, copy=True)
        with self.tape:
            data = tree_map(lambda x: x.item() if isinstance(x, torch.Tensor) else x, args[0])
        with torch._C._DisableTorchDispatch():
            make = partial(torch.tensor, data, device="cpu")
            dtype = kwargs.get("dtype") or make().dtype
            if make().numel() == 0:  # by which transformers asks for the default device
                return make(dtype=dtype, device=kwargs.get("device"))
            # Unrounded, as the graph serves engines of any precision.
            real = make(dtype=torch.float64 if dtype.is_floating_point else dtype)
            return self.tape.literal(real, dtype)
