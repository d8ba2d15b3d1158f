"""Lists a model's parameters in one form, however its checkpoint stores them, for diff-models."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from lockstep.describing.tape import Tape
from lockstep.describing.views import dense
from lockstep.describing.weights import Weights


def is_stack_of_experts(module: Any) -> bool:
    return hasattr(module, "is_concatenated")


def adds_one_to_gain(module: Any) -> bool:
    """Whether it is a norm that multiplies by 1 + weight, as Gemma's does."""
    gain = getattr(module, "weight", None)
    if "Norm" not in type(module).__name__ or gain is None or gain.ndim != 1:
        return False
    zeros = {name: torch.zeros(one.shape) for name, one in module.named_parameters()}
    x = torch.arange(len(gain), dtype=torch.float32)[None, None]
    try:
        return bool(torch.func.functional_call(module, zeros, (x,)).any())
    except Exception:  # it needs other inputs, as a gated norm does
        return False


def _plain_forms(module: Any, name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """Matrices are [out, in], and the gate is apart from the up projection of experts."""
    if isinstance(module, transformers.pytorch_utils.Conv1D) and tensor.ndim == 2:
        tensor = tensor.T
    if is_stack_of_experts(module) and module.is_transposed and tensor.ndim == 3:
        tensor = tensor.transpose(1, 2)
    if is_stack_of_experts(module) and name.startswith("gate_up"):
        gate, up = (
            tensor.chunk(2, 1) if module.is_concatenated else (tensor[:, ::2], tensor[:, 1::2])
        )
        yield from ((name.replace("_up", ""), gate), (name.replace("gate_", ""), up))
    else:
        yield name, tensor


def parameters_of(model: Any, tape: Tape, weights: Weights) -> list[dict[str, Any]]:
    """Those that the graph reads."""
    entries, listed = [], set()
    for path, module in model.named_modules():
        for name, tensor in {**module._parameters, **module._buffers}.items():
            if tensor is None or not (stored := weights.tensors_in(tape.view(tensor).buffer)):
                continue
            listed |= stored
            extra = {"adds_one": True} if name == "weight" and adds_one_to_gain(module) else {}
            for part, values in _plain_forms(module, name, tensor):
                view = weights.reference_to(tape.view(values))
                entries.append({"name": f"{path}.{part}", "values": view, **extra})
    # The loader has computed something from these, so they are listed as they are stored.
    for buffer in weights.tensors():
        if buffer.stored and buffer not in listed:
            name, shape = buffer.stored
            entries.append({"name": name, "values": weights.reference_to(dense(buffer, shape))})
    return entries
