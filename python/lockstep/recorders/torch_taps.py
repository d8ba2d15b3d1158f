"""What the recorders of PyTorch models share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lockstep.dump import PRECISIONS, coarsest_precision
from lockstep.module_sites import has_weights


def as_array(tensor: Any) -> Any:
    values = tensor.detach()
    if values.is_floating_point() and values.dtype not in (torch.float16, torch.float64):
        values = values.float()  # which holds bf16 exactly
    return values.cpu().numpy()


def precision_of(model: Any, so_far: str = "f64") -> str:
    """Some models keep their embedding or their norms in f32. Under autocast a product is coarser
    than its operands, unless they are f64."""
    # Floats of one byte are the levels of quantised weights.
    weights = [one for one in model.parameters() if one.is_floating_point() and one.itemsize > 1]
    dtypes = {weight.dtype for weight in weights}
    for device in {weight.device.type for weight in weights if weight.dtype != torch.float64}:
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
    return max(so_far, coarsest_precision(dtypes), key=PRECISIONS.index)


def tensors_in(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    items = list(result.values()) if isinstance(result, dict) else result
    for index, one in enumerate(items if isinstance(items, tuple | list) else [items]):
        if isinstance(one, torch.Tensor) and one.layout == torch.strided:
            yield f"{name}.out{index}" if index else name, one


def tensors_among(values: Any) -> list[Any]:
    """However they are nested."""
    return [one for one in tree_leaves(values) if isinstance(one, torch.Tensor)]


def tap_modules(model: Any, keep: Callable[[str, Any], None], undo: ExitStack) -> None:
    """Calls keep(name, tensor) with what each module gives, and what those with weights take. It
    must copy the values at once, as a later op may change them in place."""

    def take_input(path: str, _: Any, arguments: Any) -> None:
        for name, tensor in tensors_in(f"{path}.in", arguments[:1]):
            keep(name, tensor)

    def take_result(path: str, _: Any, _arguments: Any, result: Any) -> None:
        for name, tensor in tensors_in(path, result):
            keep(name, tensor)

    for path, module in list(model.named_modules())[1:]:
        if has_weights(module):
            undo.enter_context(module.register_forward_pre_hook(partial(take_input, path)))
        undo.enter_context(module.register_forward_hook(partial(take_result, path)))
