"""Describes a folder's causal language model, by one pass over a whole sequence."""

import json
from pathlib import Path
from typing import Any

import transformers

from lockstep.describing.attention import BY_CALLS, NOT_CAUSAL
from lockstep.describing.graph_file import graph_of
from lockstep.describing.nodes import NodeCutter
from lockstep.describing.parameters import parameters_of
from lockstep.describing.source import Source, config_of, numbers_in
from lockstep.describing.tape import Tape
from lockstep.describing.token_pass import length_for, trace_pass
from lockstep.describing.views import CannotDescribe

_LONG, _SHORT = 512, 16  # tokens
_OF_A_SHORTER_GRAPH = ("length", "weights", "programs", "nodes")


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
        raise CannotDescribe(
            f"transformers has no causal language model for '{config.model_type}', {BY_CALLS}"
        )
    return next(
        (one for one in classes if one.__name__ in (config.architectures or [])), classes[0]
    )


def _with_defaults(config: Any) -> str:
    settings = json.loads(config.to_json_string(use_diff=False))
    # Some models have names of their own for the usual settings.
    settings |= {
        usual: settings[own] for usual, own in config.attribute_map.items() if own in settings
    }
    return json.dumps(settings | {"_name_or_path": None})


def _graph_for(source: Source, tokens: int, context: int) -> dict[str, Any]:
    config, text = source.config, source.config.get_text_config()
    sizes = {size for shape, _ in source.checkpoint.values() for size in shape}
    tape = Tape(length_for(tokens, context, sizes | {*numbers_in(config.to_dict())}))
    model = source.load(tape)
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
    by_row = not any(program["length"] for program in graph["programs"])
    length = max(tape.length, tokens) if by_row else tape.length
    return {"layers": layers, "length": length, "parameters": parameters, **graph}


def describe(
    folder: Path, tokens: int, past_context: bool, trusted: bool, quantised: Any = None
) -> dict[str, Any]:
    """The graph for sequences of up to `tokens`."""
    config = config_of(folder, trusted)
    source = Source(folder, _class_of(config, folder, trusted), config, quantised)
    text = source.config.get_text_config()
    context = max(getattr(text, "max_position_embeddings", None) or 0, 0)
    tokens = tokens if past_context else min(tokens, context or tokens)
    graph = _graph_for(source, tokens, context)
    # A scan costs its graph's whole length, however short the sequence is.
    if tokens >= _LONG and any(program["length"] for program in graph["programs"]):
        graph["shorter"] = []
        while (tokens := tokens // 8) >= _SHORT:
            own = _graph_for(source, tokens, context)
            graph["shorter"].append({key: own[key] for key in _OF_A_SHORTER_GRAPH})
    return source.graph_file({"context": context, "settings": _with_defaults(text), **graph})
