"""Undoes what mlx-lm's converter does to a checkpoint, so that transformers can load it.

The converter renames tensors, stacks experts, turns some matrices and shifts some gains. The rules
here follow from the model's modules, and share no code with mlx-lm, whose loading is to be judged.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from lockstep.describing.parameters import adds_one_to_gain, is_stack_of_experts

# In these the converter stores 1 + gain. In others, such as Gemma, mlx-lm adds the 1 as it runs.
_WITH_SHIFTED_GAINS = "qwen3_5", "qwen3_next", "step3p5"
_ROLES = {"gate": "gate_proj|w1", "up": "up_proj|w3|fc1", "down": "down_proj|w2|fc2"}


def is_converted_by_mlx(folder: Path) -> bool:
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "np") as opened:
            return bool((opened.metadata() or {}).get("format") == "mlx")
    return False


def _plain(name: str) -> str:
    """Without the prefixes of the model's body."""
    return re.sub(r"^((model|language_model|transformer)\.)+", "", name)


def _layer_of(name: str) -> str | None:
    return next((word for word in name.split(".") if word.isdigit()), None)


def _may_be_renamed(own: str, in_mlx: str) -> bool:
    """Whether the two agree in their layer, their last word and any role in an FFN."""

    def traits(name: str) -> Any:
        roles = [re.search(rf"\.({words})\.\w+$", name) is None for words in _ROLES.values()]
        return re.findall(r"\.\d+\.", name), name.rpartition(".")[2], roles

    return bool(traits(own) == traits(in_mlx))


class MlxLayout:
    def __init__(self, model: Any) -> None:
        """`model` has no weights."""
        self._modules = dict(model.named_modules())
        own = model.state_dict()
        self._saved = revert_weight_conversion(model, own)
        names = {**self._saved, **own}
        self._wanted = {_plain(name): (name, one.shape) for name, one in names.items()}
        shifts = model.config.model_type.startswith(_WITH_SHIFTED_GAINS)
        self._shifted = {
            _plain(f"{path}.weight")
            for path, module in self._modules.items()
            if shifts and adds_one_to_gain(module)
        }

    def is_shifted(self, name: str) -> bool:
        return _plain(name) in self._shifted

    def restore(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """By transformers' names. The gains stay shifted."""
        restored, others = {}, {}
        for name, tensor in tensors.items():
            if _plain(name) not in self._wanted:
                others[name] = tensor
                continue
            own, shape = self._wanted[_plain(name)]
            module = self._modules.get(own.rpartition(".")[0])
            is_inputs_first = isinstance(module, transformers.pytorch_utils.Conv1D)
            has_channels_last = tensor.ndim == 3 and tensor.shape != shape  # of a convolution
            is_turned = has_channels_last or (is_inputs_first and tensor.ndim == 2)
            restored[own] = tensor.transpose(-1, -2) if is_turned else tensor
        for path, module in self._modules.items():
            if is_stack_of_experts(module) or path.endswith("kv_b_proj"):
                own = {
                    name: one for name, one in others.items() if _layer_of(name) == _layer_of(path)
                }
                joined = _experts(module, own) if is_stack_of_experts(module) else _latent(own)
                restored |= {f"{path}.{name}": one for name, one in joined.items()}
        lacking = {name: one for name, one in self._saved.items() if name not in restored}
        for name, tensor in others.items():
            alike = [own for own, one in lacking.items() if one.shape == tensor.shape]
            if len(fitting := [own for own in alike if _may_be_renamed(own, name)]) == 1:
                restored[fitting[0]] = tensor
        return others | restored


def _named(tensors: dict[str, Any], ending: str) -> Any:
    return next((one for name, one in tensors.items() if re.search(rf"\.{ending}$", name)), None)


def _experts(module: Any, of_layer: dict[str, Any]) -> dict[str, Any]:
    """MLX has a stack of [out, in] matrices for each of gate, up and down."""
    joined = {}
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        gate, up, down = (
            _named(of_layer, rf"(switch_\w+|experts)\.({names})\.{kind}")
            for names in _ROLES.values()
        )
        if up is None or down is None or (gate is not None) != module.has_gate:
            continue
        if gate is not None:
            up = torch.stack([gate, up], 1 if module.is_concatenated else 2).flatten(1, 2)
        for name, one in (
            ("gate_up_proj" if module.has_gate else "up_proj", up),
            ("down_proj", down),
        ):
            is_turned = module.is_transposed and kind == "weight"
            joined[name + suffix] = one.transpose(1, 2) if is_turned else one
    return joined


def _latent(of_layer: dict[str, Any]) -> dict[str, Any]:
    """MLX keeps the keys' and the values' halves of kv_b_proj apart, by head."""
    keys, values = _named(of_layer, r"embed_q\.weight"), _named(of_layer, r"unembed_out\.weight")
    if keys is None or values is None:
        return {}
    return {"weight": torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1)}
