"""Tiny random encoders, encoder-decoders and multimodal models of the installed transformers, and
inputs for them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from scripts.tiny_models import SMALL, VOCAB, save_shaken

IMAGE_ID = VOCAB - 2
# By model_type, from the least wanted class to the most.
_CLASSES: dict[str, Any] = {
    **{
        kind: name
        for kind, name in auto.MODEL_MAPPING_NAMES.items()
        if kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    },
    **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_SIZES = [
    (2, "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers"),
    (2, "num_decoder_layers num_encoder_layers"),
    (64, "dim embed_dim emb_dim out_hidden_size projection_dim embedding_size"),
    (96, "d_ff hidden_dim encoder_ffn_dim mlp_dim"),
    (4, "num_heads encoder_attention_heads num_key_value_heads"),
    (16, "d_kv num_mel_bins query_pre_attn_scalar max_source_positions"),
    (1, "decoder_start_token_id"),
    (IMAGE_ID, "image_token_id image_token_index"),
    (IMAGE_ID - 1, "video_token_id video_token_index"),
    (IMAGE_ID - 2, "vision_start_token_id"),
    (IMAGE_ID - 3, "vision_end_token_id"),
]
_SMALL = {name: value for name, value in SMALL.items() if name != "is_decoder"}
_SMALL |= {name: value for value, names in _SIZES for name in names.split()}
_OF_A_TOWER = {"image_size": 32, "patch_size": 8}
_SETTINGS: dict[str, dict[str, Any]] = {
    "gemma3": {"mm_tokens_per_image": 4},
    "qwen2_5_vl_vision": {"window_size": 32, "fullatt_block_indexes": [1]},
}


def kinds() -> list[str]:
    return sorted(_CLASSES)


def _shrunk(config: Any) -> dict[str, Any]:
    known = config.to_dict()
    sizes = _SMALL | (_OF_A_TOWER if "patch_size" in known else {})
    sizes |= {"head_dim": 8} if "kv_lora_rank" in known else {}
    if known.get("sliding_window") is None:  # a cache would heed it, though the model has no window
        sizes.pop("sliding_window")
    settings: dict[str, Any] = {
        name: value
        for name, value in sizes.items()
        if name in known and isinstance(known[name], int | None)
    }
    if (rope := known.get("rope_parameters") or {}).get(
        "mrope_section"
    ) or "vl_text" in config.model_type:
        settings["rope_parameters"] = rope | {"mrope_section": [2, 3, 3]}
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PretrainedConfig):
            settings[name] = _shrunk(part) | {"model_type": part.model_type}
            if name == "decoder" and config.is_encoder_decoder:
                settings[name] |= {"is_decoder": True, "add_cross_attention": True}
    return settings | _SETTINGS.get(config.model_type, {})


def save(kind: str, folder: Path) -> Path:
    name = _CLASSES[kind]
    make = getattr(transformers, name if isinstance(name, str) else name[0])
    config = make.config_class(**_shrunk(make.config_class()))
    with torch.device("meta"):
        if make(config).num_parameters() > 3e7:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    return save_shaken(make(config), folder)


def load(folder: Path, dtype: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype=dtype)


def _image_inputs(model: Any, wanted: Any) -> dict[str, Any]:
    vision = getattr(model.config, "vision_config", None) or model.config
    if "image_grid_thw" in wanted:  # two images of different sizes
        patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        grid = torch.tensor([[1, 4, 6], [1, 6, 6]])
        return {"pixel_values": torch.randn(60, patch), "image_grid_thw": grid}
    size = getattr(vision, "image_size", None) or 64
    sides = [size] * 2 if isinstance(size, int) else list(size)
    pixels = torch.randn(1, getattr(vision, "num_channels", 3), *(min(one, 224) for one in sides))
    inputs = {"pixel_values": pixels[None] if "pixel_attention_mask" in wanted else pixels}
    needs_sizes = "image_sizes" in wanted and model.config.model_type != "llava"
    return inputs | ({"image_sizes": torch.tensor([sides])} if needs_sizes else {})


def _ids_with_images(model: Any, images: dict[str, Any], wanted: Any) -> dict[str, Any]:
    features = model.get_image_features(**images, return_dict=True).pooler_output
    parts = [torch.tensor([5, 9])]
    for one in features:
        tokens = one.numel() // one.shape[-1]
        parts += [torch.tensor([IMAGE_ID - 2, *[IMAGE_ID] * tokens, IMAGE_ID - 3])]
    ids = torch.cat([*parts, torch.arange(20, 27)])[None]
    types = {name: (ids == IMAGE_ID).long() for name in ("token_type_ids", "mm_token_type_ids")}
    return {"input_ids": ids} | {name: one for name, one in types.items() if name in wanted}


def inputs_for(model: Any) -> dict[str, Any]:
    torch.manual_seed(1)
    config, wanted = model.config, inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = _image_inputs(model, wanted) if "pixel_values" in wanted else {}
    if "input_values" in wanted:
        inputs["input_values"] = torch.randn(1, 4000)
    elif "input_features" in wanted:
        inputs["input_features"] = torch.randn(1, 16, 32)
    inputs = {
        name: one.to(model.dtype) if one.is_floating_point() else one
        for name, one in inputs.items()
    }
    if inputs and getattr(config, "image_token_id", None) == IMAGE_ID:
        inputs |= _ids_with_images(model, inputs, wanted)
    elif "input_ids" in wanted and inputs:
        inputs["input_ids"] = torch.randint(3, 200, (1, 12))
    elif "input_ids" in wanted:  # a padded batch
        is_real = torch.arange(12) < torch.tensor([[12], [9]])
        inputs = {
            "input_ids": torch.randint(3, 200, (2, 12)) * is_real,
            "attention_mask": is_real.long(),
        }
    return inputs


def runner_of(model: Any) -> Callable[[], Any]:
    """It generates a few tokens with its cache, if it can."""
    with torch.no_grad():
        inputs = inputs_for(model)
    if model.can_generate():
        settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
        settings |= {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
        generate = transformers.GenerationMixin.generate
        return lambda: generate(
            model, **inputs, **settings, suppress_tokens=[IMAGE_ID, IMAGE_ID - 1]
        )
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = torch.randint(3, 200, (len(next(iter(inputs.values()))), 5))
    return lambda: model(**inputs)
