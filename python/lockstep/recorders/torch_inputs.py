"""Finds the inputs of a transformers model that the reference does not model."""

from collections.abc import Iterator
from inspect import signature
from typing import Any

import torch

CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "kv_cache", "kv_caches")
_MODELLED = (*CACHES, "input_ids", "inputs_embeds", "attention_mask", "position_ids")
# They repeat what the positions say, or do not change the logits.
_HARMLESS = ("cache_position", "seq_idx", "logits_to_keep", "labels", "shift_labels")


def _is_causal(mask: Any, cached: int, config: Any) -> bool:
    """Whether each row sees as many keys as under one of the masks that a graph may have."""
    seen = (mask if mask.dtype == torch.bool else mask == 0).sum(-1).cpu()
    causal = cached + 1 + torch.arange(mask.shape[-2])
    window = getattr(config, "sliding_window", None) or int(causal[-1])
    chunk = getattr(config, "attention_chunk_size", None) or int(causal[-1])
    counts = (causal, causal.clamp(max=window), (causal - 1) % chunk + 1)
    return any(bool((seen == one).all()) for one in counts)


def unmodelled_inputs(model: Any, given: dict[str, Any], cached: int) -> Iterator[str]:
    masks = given.get("attention_mask")
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        is_whole = isinstance(mask, torch.Tensor) and mask.ndim > 2
        if is_whole and not _is_causal(mask, cached, model.config.get_text_config()):
            yield "an attention_mask that is not causal"
    if given.get("is_causal", getattr(model.config, "is_causal", None)) is False:
        yield "is_causal=False"
    positions = given.get("position_ids")
    if positions is not None and positions.ndim > 2 and (positions != positions[0]).any():
        yield "positions with several axes"
    yield from other_tensors(model, given)


def other_tensors(model: Any, given: dict[str, Any]) -> Iterator[str]:
    """The inputs beside text, such as an image."""
    for name in given.keys() & signature(model.forward).parameters.keys():
        if name in (*_MODELLED, *_HARMLESS) or not isinstance(given[name], torch.Tensor):
            continue
        # Type 0 is plain text, but GPT-2 and its kin add an embedding even for that.
        is_text = name.endswith("token_type_ids") and not hasattr(model.base_model, "wte")
        if not is_text or given[name].any():
            yield name
