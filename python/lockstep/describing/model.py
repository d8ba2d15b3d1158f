"""Loads a folder's model without its weights, and traces one pass over a whole sequence."""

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

from lockstep.describing.attention import NOT_CAUSAL
from lockstep.describing.graph_file import FORMAT, graph_of
from lockstep.describing.mlx_layout import MlxLayout, is_converted_by_mlx
from lockstep.describing.nodes import NodeCutter
from lockstep.describing.parameters import parameters_of
from lockstep.describing.tape import Tape
from lockstep.describing.token_pass import length_for, trace_pass
from lockstep.describing.views import Buffer, CannotDescribe

_MOST_LAYERS = 4096
Checkpoint = dict[str, tuple[tuple[int, ...], Any]]  # by name: shape and dtype
Layout = Callable[[dict[str, Any]], dict[str, Any]]  # gives what transformers loads


def _class_of(config: Any, folder: Path, trusted: bool) -> Any:
    classes_of_its_own = getattr(config, "auto_map", {})
    own = classes_of_its_own.get("AutoModelForCausalLM") or classes_of_its_own.get(
        "AutoModelForImageTextToText"
    )
    if own and trusted:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(own, folder)
    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes:
        raise CannotDescribe(f"transformers has no causal language model for '{config.model_type}'")
    return next(
        (one for one in classes if one.__name__ in (config.architectures or [])), classes[0]
    )


def _require_few_layers(settings: dict[str, Any]) -> None:
    """transformers would build them all, until memory ran out."""
    for name, value in settings.items():
        if isinstance(value, dict):
            _require_few_layers(value)
        elif (
            re.fullmatch(r"(n|num)_\w*(layers?|blocks)", name)
            and max(_numbers_in(value), default=0) > _MOST_LAYERS
        ):
            raise CannotDescribe(f"{name} is {value}, past the limit of {_MOST_LAYERS}")


def _config_of(folder: Path, trusted: bool) -> Any:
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


def _with_defaults(config: Any) -> str:
    settings = json.loads(config.to_json_string(use_diff=False))
    # Some models have names of their own for the usual settings.
    settings |= {
        usual: settings[own] for usual, own in config.attribute_map.items() if own in settings
    }
    return json.dumps(settings | {"_name_or_path": None})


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


def _numbers_in(settings: Any) -> Iterator[int]:
    if isinstance(settings, int):
        yield settings
    elif isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _numbers_in(value)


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


def describe(
    folder: Path, tokens: int, past_context: bool, trusted: bool, quantised: Any = None
) -> dict[str, Any]:
    """The graph for sequences of up to `tokens`. `quantised` has the "matrices" that the folder
    stores as levels and scales, and the names of those "parts"."""
    config = _config_of(folder, trusted)
    kind = _class_of(config, folder, trusted)
    runs_own_code = any(
        one.__module__.startswith("transformers_modules") for one in (kind, type(config))
    )
    checkpoint = _checkpoint_of(folder, kind, config)
    matrices, parts = (quantised["matrices"], set(quantised["parts"])) if quantised else ({}, set())
    checkpoint = {name: stored for name, stored in checkpoint.items() if name not in parts}
    checkpoint |= {name: (tuple(one["shape"]), torch.bfloat16) for name, one in matrices.items()}
    text = config.get_text_config()
    if kind.config_class is type(text):
        config = text
    context = max(getattr(text, "max_position_embeddings", None) or 0, 0)
    tokens = tokens if past_context else min(tokens, context or tokens)
    sizes = {size for shape, _ in checkpoint.values() for size in shape}
    tape = Tape(length_for(tokens, context, sizes | {*_numbers_in(config.to_dict())}))
    of_mlx = MlxLayout(_without_weights(kind, config)) if is_converted_by_mlx(folder) else None
    layout = of_mlx.restore if of_mlx else _quantised_layout(matrices, kind, config)
    model = _load(tape, kind, config, checkpoint, layout)
    # The mask shows this too, unless the model adds a bias to it.
    is_an_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_an_encoder and getattr(model.config, "is_decoder", True) is False:
        raise CannotDescribe(NOT_CAUSAL)
    layers = trace_pass(
        tape, model, text.vocab_size // 3, lambda ids: model(input_ids=ids, use_cache=False)
    )
    if tape.asked_for_length:
        raise CannotDescribe(f"its ops change with the length of a sequence past {context} tokens")
    cutter = NodeCutter(tape.length, tape.steps)
    for step in tape.steps:
        cutter.take(step)
    graph = graph_of(cutter, getattr(text, "routed_scaling_factor", None) or 1)
    parameters = parameters_of(model, tape, cutter.weights)
    for entry in graph["weights"]:
        if of_mlx and of_mlx.is_shifted(entry.get("tensor", "")):
            entry["plus"] = -1
    by_row = not any(program["length"] for program in graph["programs"])
    return {
        **FORMAT,
        "model_type": text.model_type,
        "transformers": transformers.__version__,
        "own_code": runs_own_code,
        "config": (folder / "config.json").read_text(encoding="utf-8-sig"),
        "layers": layers,
        "context": context,
        "length": max(tape.length, tokens) if by_row else tape.length,
        "settings": _with_defaults(text),
        "parameters": parameters,
        **graph,
    }
