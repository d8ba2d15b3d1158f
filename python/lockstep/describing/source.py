"""Loads a folder's model onto a tape, without reading its weights."""

import json
import os
import re
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from lockstep.describing.graph_file import FORMAT
from lockstep.describing.mlx_layout import MlxLayout, is_converted_by_mlx
from lockstep.describing.tape import Tape
from lockstep.describing.views import Buffer, CannotDescribe

_MOST_LAYERS = 4096
Checkpoint = dict[str, tuple[tuple[int, ...], Any]]  # by name: shape and dtype
Layout = Callable[[dict[str, Any]], dict[str, Any]]  # gives what transformers loads


def _require_few_layers(settings: dict[str, Any]) -> None:
    """transformers would build them all, until memory ran out."""
    for name, value in settings.items():
        if isinstance(value, dict):
            _require_few_layers(value)
        elif (
            re.fullmatch(r"(n|num)_\w*(layers?|blocks)", name)
            and max(numbers_in(value), default=0) > _MOST_LAYERS
        ):
            raise CannotDescribe(f"{name} is {value}, past the limit of {_MOST_LAYERS}")


def config_of(folder: Path, trusted: bool) -> Any:
    settings = json.loads((folder / "config.json").read_bytes())
    _require_few_layers(settings)
    kind = settings.get("model_type")
    if kind not in transformers.CONFIG_MAPPING and not (trusted and "auto_map" in settings):
        if "auto_map" in settings:
            raise CannotDescribe("it needs the folder's own code; --trust-remote-code runs that")
        raise CannotDescribe(
            f"transformers {transformers.__version__} does not know model_type '{kind}'; "
            "a newer one may"
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    # A graph is of the arithmetic, however the weights are stored.
    for one in (config, config.get_text_config()):
        vars(one).pop("quantization_config", None)
    return config


def _dtype_for(stored: str) -> Any:
    if stored in ("F32", "F64"):
        return torch.float32
    return torch.bfloat16 if "F" in stored else torch.int64


def _checkpoint_of(folder: Path, kind: Any, config: Any) -> Checkpoint:
    """From the files' headers or, if there are none, as transformers would save the model."""
    files = [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists() and not files[0].exists():
        files = [folder / name for name in {*json.loads(index.read_bytes())["weight_map"].values()}]
    if not all(file.exists() for file in files):
        model = _without_weights(kind, config)
        tied = model.get_expanded_tied_weights_keys(all_submodels=True)
        kept = {name: value for name, value in model.state_dict().items() if name not in tied}
        saved = revert_weight_conversion(model, kept)
        return {name: (tuple(x.shape), x.dtype) for name, x in saved.items()}
    tensors = {}
    for file in sorted(files):
        with safe_open(file, "np") as opened:
            for name in list(opened.keys()):
                header = opened.get_slice(name)
                tensors[name] = (tuple(header.get_shape()), _dtype_for(header.get_dtype()))
    return tensors


def _without_weights(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind(config)


def _quantised_layout(matrices: dict[str, Any], kind: Any, config: Any) -> Layout:
    """Quantised matrices are listed as [out, in], and GPT-2's modules hold them as [in, out]."""
    if not matrices:
        return dict
    model = _without_weights(kind, config)
    prefix = f"{model.base_model_prefix}."
    of_conv1d = {
        f"{path.removeprefix(prefix)}.weight"
        for path, module in model.named_modules()
        if isinstance(module, transformers.pytorch_utils.Conv1D)
    }
    turned = [
        name
        for name, matrix in matrices.items()
        if matrix["transposed"] or name.removeprefix(prefix) in of_conv1d
    ]
    return lambda tensors: tensors | {name: tensors[name].transpose(-1, -2) for name in turned}


def numbers_in(settings: Any) -> Iterator[int]:
    if isinstance(settings, int):
        yield settings
    elif isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from numbers_in(value)


def _load(tape: Tape, kind: Any, config: Any, checkpoint: Checkpoint, layout: Layout) -> Any:
    """Runs transformers' own loader on the tape, which so learns where each value goes."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # other threads are not taped
    tensors = {
        name: tape.filled_from(Buffer(prod(shape), "f32", stored=(name, shape)), shape, dtype)
        for name, (shape, dtype) in checkpoint.items()
    }
    with tape.running():
        # Any 16-bit type would do: it marks the ops that run in the engine's own precision.
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=layout(tensors),
            dtype=torch.bfloat16,
            attn_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    problems = {name: f"tensor '{name}' is missing" for name in report["missing_keys"]}
    for name, stored, needed in report["mismatched_keys"]:
        problems[name] = (
            f"tensor '{name}' has shape {list(stored)} where the configuration needs {list(needed)}"
        )
    for name, problem in problems.items():  # which matter only if the tensor is used
        tape.add("unknown", tape.view(model.state_dict()[name]), note=CannotDescribe(problem))
    for module in model.modules():  # the one form whose ops do not depend on the choice of experts
        if hasattr(module, "_apply_gate"):
            module.config._experts_implementation_internal = "batched_mm"
    return model


class Source:
    """A folder's model as one class of transformers. `quantised` has the "matrices" that the folder
    stores as levels and scales, and the names of those "parts"."""

    def __init__(self, folder: Path, kind: Any, config: Any, quantised: Any) -> None:
        self.folder, self.kind = folder, kind
        self.runs_own_code = any(
            one.__module__.startswith("transformers_modules") for one in (kind, type(config))
        )
        matrices, parts = (
            (quantised["matrices"], set(quantised["parts"])) if quantised else ({}, set())
        )
        stored = _checkpoint_of(folder, kind, config)
        self.checkpoint = {name: one for name, one in stored.items() if name not in parts}
        self.checkpoint |= {
            name: (tuple(one["shape"]), torch.bfloat16) for name, one in matrices.items()
        }
        text = config.get_text_config()
        self.config = text if kind.config_class is type(text) else config
        self._of_mlx = (
            MlxLayout(_without_weights(kind, self.config)) if is_converted_by_mlx(folder) else None
        )
        self._layout = (
            self._of_mlx.restore if self._of_mlx else _quantised_layout(matrices, kind, self.config)
        )

    def load(self, tape: Tape) -> Any:
        return _load(tape, self.kind, self.config, self.checkpoint, self._layout)

    def graph_file(self, content: dict[str, Any]) -> dict[str, Any]:
        graphs = (content, *content.get("shorter", ()))
        for entry in (entry for graph in graphs for entry in graph["weights"]):
            if self._of_mlx and self._of_mlx.is_shifted(entry.get("tensor", "")):
                entry["plus"] = -1
        return {
            **FORMAT,
            "model_type": self.config.get_text_config().model_type,
            "transformers": transformers.__version__,
            "own_code": self.runs_own_code,
            "config": (self.folder / "config.json").read_text(encoding="utf-8-sig"),
            **content,
        }
