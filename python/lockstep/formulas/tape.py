"""A tape for code that reads real tensors: it stores them, and keeps every value's own type."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lockstep.describing.known_values import NotKnown, evaluate
from lockstep.describing.primitives import PRIMITIVES
from lockstep.describing.rewrites import decomposed
from lockstep.describing.tape import Tape, branches_on_values
from lockstep.describing.views import Buffer, CannotDescribe, Step, scalar, steps_behind
from lockstep.formulas.rewrites import REWRITES

FLOATS = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz), "e4m3"),
    **dict.fromkeys((torch.float8_e5m2, torch.float8_e5m2fnuz), "e5m2"),
}
# Of floats, these give what any correct kernel gives, to the last bit.
_EXACT = {*"copy logical_not abs neg max min maximum minimum where take eq ne lt le gt ge".split()}
_MAY_WRAP = {*"add sub rsub mul neg bitwise_not _to_copy copy".split()}


def _with_lists_as_tensors(index: Any) -> Any:
    """PyTorch would make them on the meta device, and so lose their values."""
    if isinstance(index, tuple):
        return tuple(
            _with_lists_as_tensors(list(one) if isinstance(one, tuple) else one) for one in index
        )
    is_list = isinstance(index, list | range) and all(
        isinstance(one, int) for one in tree_leaves(list(index))
    )
    if not (is_list or isinstance(index, np.ndarray)):
        return index
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return torch.as_tensor(np.array(index), device="cpu")


class StoringTape(Tape):
    """A real tensor becomes a stored buffer when it is first used."""

    def __init__(self, length: int = 0) -> None:
        super().__init__(length)
        self.stored: dict[Buffer, Any] = {}
        self._names: dict[int, str] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # by the real one, which is kept alive

    def dtype_of(self, tensor: Any) -> str:
        dtype = tensor.dtype.to_real()
        if dtype.is_floating_point:
            return FLOATS.get(dtype, "f32")
        return super().dtype_of(tensor)

    def name_tensors_of(self, module: Any) -> None:
        named = (*module.named_parameters(), *module.named_buffers())
        self._names |= {id(tensor): name for name, tensor in named}

    def store(self, real: Any, name: str) -> Buffer:
        """`real` must be contiguous."""
        if any(buffer.stored and buffer.stored[0] == name for buffer in self.stored):
            name = f"{name} {len(self.stored)}"
        values = torch.view_as_real(real.resolve_conj()) if real.is_complex() else real
        buffer = Buffer(values.numel(), self.dtype_of(real), stored=(name, tuple(values.shape)))
        self.stored[buffer] = values
        return buffer

    def tensor_over(self, buffer: Buffer, shape: Any, dtype: Any) -> Any:
        """A contiguous tensor whose memory is that buffer."""
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._buffers[tensor.untyped_storage()._cdata] = (tensor.untyped_storage(), buffer)
        return tensor

    def without_values(self, item: Any, name: str = "a constant") -> Any:
        if not isinstance(item, torch.Tensor) or item.is_meta:
            return item
        if torch._C._functorch.is_functorch_wrapped_tensor(item):
            return item  # the op that reads it is given what is inside
        if id(item) not in self._stand_ins:
            with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.no_grad():
                # Its axes keep their order in memory, on which view() depends.
                order = sorted(range(item.ndim), key=lambda axis: -item.stride(axis))
                order = list(range(item.ndim)) if item.is_contiguous() else order
                dense = item.detach().permute(order).contiguous().cpu()
                buffer = self.store(dense, self._names.get(id(item), name))
                tensor = self.tensor_over(buffer, dense.shape, item.dtype)
                tensor = tensor.permute([order.index(axis) for axis in range(item.ndim)])
                # Unlike requires_grad_(), this is allowed inside torch.func.vjp.
                leaf = torch.Tensor._make_subclass(torch.Tensor, tensor, item.requires_grad)
                self._stand_ins[id(item)] = (item, leaf)
        return self._stand_ins[id(item)][1]

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = (args[0], _with_lists_as_tensors(args[1]), *args[2:])
        # Some functions refuse tensors on different devices before any op is reached.
        if getattr(function, "__name__", "") != "__get__":
            args, kwargs = tree_map(self.without_values, (args, kwargs))
        return function(*args, **kwargs)


class FormulaTape(StoringTape):
    """Code may branch on its stored tensors, as long as no rounding could decide the branch."""

    def __init__(self) -> None:
        super().__init__()
        self.known = self.stored  # the tensors of the buffers that it may branch on
        self.orders: dict[Step, str] = {}  # of choices: "any", or "stable", if not just by value

    def real_of(self, tensor: Any) -> Any:
        view, now = self.view(tensor), len(self.steps)
        of_floats = {buffer for buffer in self.known if buffer.holds_floats()}
        for step in steps_behind([view], now):
            if any(one.buffer in of_floats for one in step.inputs):
                narrows = step.op == "copy" and step.out.buffer.dtype not in (
                    *("f32", "f64", step.inputs[0].buffer.dtype),
                )
                if step.op not in _EXACT or narrows:
                    raise branches_on_values()
                of_floats |= {step.out.buffer} if step.out.buffer.holds_floats() else set()
        try:
            with torch._C._DisableTorchDispatch(), torch.device("cpu"):
                return evaluate(view, now, 0, known=self.known).to(tensor.dtype, copy=True)
        except NotKnown:
            raise branches_on_values() from None

    def values_of(self, tensor: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.real_of(tensor).tolist()

    def shaped_by_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.masked_select.default:
            with self:
                values, mask = torch.broadcast_tensors(*args)
                return values[mask]
        args = tree_map_only(torch.Tensor, self.real_of, args)
        return tree_map(self.without_values, op(*args, **kwargs))

    def reinterpreted(self, tensor: Any, dtype: Any) -> Any:
        buffer = self.view(tensor).buffer
        if buffer.writes or buffer not in self.stored:
            return super().reinterpreted(tensor, dtype)
        return self.without_values(self.real_of(tensor).view(dtype))

    def rewrite_of(self, op: Any, name: str, named: dict[str, Any]) -> Callable[[], Any] | None:
        if name in REWRITES:
            return partial(REWRITES[name], *named.values())
        if (own := super().rewrite_of(op, name, named)) or name in PRIMITIVES:
            return own
        return decomposed(torch._decomp.decomposition_table.get(op), op, named)

    @contextmanager
    def _as_one_op(self, results: list[Any]) -> Iterator[None]:
        """PyTorch computes an op of 16 bits in f32 inside. Its caller asked only for 16 bits, so a
        kernel may store each step in those."""
        first = len(self.steps)
        yield
        floats = (
            one for one in results if isinstance(one, torch.Tensor) and one.is_floating_point()
        )
        dtype = next((self.dtype_of(one) for one in floats), "")
        for step in self.steps[first:] if dtype in ("engine", "f16", "bf16", "f64") else ():
            buffer = step.out.buffer
            if buffer.dtype == "f32" and buffer.writes[0].time >= first and not buffer.stored:
                buffer.dtype = dtype

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        results: list[Any] = []
        with self._as_one_op(results):
            result = super().call(function, args, kwargs)
            if function is not torch.autograd.grad:
                results += tree_leaves(result)
        return result

    def note(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        first = len(self.steps)
        results: list[Any] = []
        with self._as_one_op(results):
            try:
                result = super().note(op, name, args, kwargs)
            except NotImplementedError:  # PyTorch cannot tell its result's shape
                raise CannotDescribe(f"it uses aten.{name}, which the reference lacks") from None
            except (ArithmeticError, IndexError, TypeError, ValueError) as error:
                raise CannotDescribe(f"aten.{name} cannot be followed here: {error}") from error
            results += tree_leaves(result)
        named = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        for step in self.steps[first:]:
            if step.op == "unknown":  # by the name that its caller knows
                step.note = f"aten.{name}"
            elif step.op == "top" and (named.get("stable") or named.get("sorted") is False):
                self.orders[step] = "stable" if named.get("stable") else "any"
        if name in _MAY_WRAP and result.dtype in (torch.int8, torch.uint8, torch.int16):
            self._wrap_round(result)
        return result

    def _wrap_round(self, tensor: Any) -> None:
        """Unpacking of 4-bit levels counts on what overflow does."""
        limits, view = torch.iinfo(tensor.dtype), self.view(tensor)
        self.map("sub", view, view, scalar(limits.min))
        self.map("remainder", view, view, scalar(2**limits.bits))
        self.map("add", view, view, scalar(limits.min))
