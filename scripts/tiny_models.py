"""Tiny random models of the causal language models that the installed transformers has."""

import inspect
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lockstep

VOCAB, LAYERS = 320, 4
TOKENS = [(index * 37 + 5) % 251 + 3 for index in range(32)]
STEPS = [27, 1, 1, 1, 1, 1]
_CACHES = ("cache", "past_key_values", "cache_params", "state")

# Each value, and the names that configurations have for such a size.
_SIZES = [
    (VOCAB, "vocab_size vocab_size_per_layer_input"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"),
    (64, "hidden_size n_embd d_model word_embed_proj_dim lru_width"),
    (4, "num_attention_heads n_head n_heads decoder_attention_heads linear_num_value_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads index_n_heads"),
    (2, "n_group o_groups"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    (16, "head_dim qk_nope_head_dim v_head_dim kv_lora_rank index_head_dim index_topk o_lora_rank"),
    (16, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_d_state"),
    (16, "state_size ssm_state_size mamba_chunk_size chunk_size attention_chunk_size"),
    (16, "hidden_size_per_layer_input linear_head_dim swa_head_dim"),
    (4, "linear_num_heads swa_num_attention_heads"),
    (96, "intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size"),
    (96, "intermediate_size_mlp first_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank global_head_dim"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (8, "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads"),
    (128, "mamba_d_ssm"),
    (11, "sliding_window sliding_window_size"),
    (1, "topk_group first_k_dense_replace mamba_n_groups n_groups bos_token_id"),
    (0, "num_kv_shared_layers pad_token_id"),
    (2, "eos_token_id"),
    (True, "is_decoder"),
]
SMALL = {name: value for value, names in _SIZES for name in names.split()}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 29,
    "short_factor": [1 + pair / 10 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
}
# A name with a plus is a variant of the kind before it.
_SETTINGS: dict[str, dict[str, Any]] = {
    "rwkv": {"attention_hidden_size": 64},
    "mamba2": {"num_heads": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "bailing_hybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "n_group": 1},
    "blenderbot": {"encoder_layers": LAYERS},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4, "window_size": 11},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "xlstm": {"embedding_dim": 128, "hidden_size": 128, "num_blocks": LAYERS, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "num_hidden_layers": 6,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
    "inkling2_text": {"unpadded_vocab_size": VOCAB},
    "inkling2_loop_text": {"unpadded_vocab_size": VOCAB},
    "kolibri1_1": {"index_num_heads": 2},
    "phi3+longrope": {
        "rope_parameters": _LONGROPE,
        "original_max_position_embeddings": 29,
        "max_position_embeddings": 256,
    },
}
_SETTINGS["zamba2+unclamped"] = _SETTINGS["zamba2"] | {"time_step_min": 1e-9}


def kinds() -> list[str]:
    """A multimodal model is left to its language model, which has a kind of its own."""
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_SETTINGS})


def config_of(kind: str, **changes: Any) -> Any:
    make = transformers.CONFIG_MAPPING[kind.partition("+")[0]]
    usual = make()
    if usual.get_text_config() is not usual and usual.sub_configs:
        raise ValueError("it is no text model")
    known = usual.to_dict()
    sizes = SMALL | (_LATENT if "kv_lora_rank" in known else {})
    settings = {name: value for name, value in sizes.items() if name in known}
    return make(**settings | _SETTINGS.get(kind, {}) | changes)


def longer(kind: str, tokens: int) -> dict[str, int]:
    """The changes that give a model a context of at least so many tokens."""
    known = config_of(kind).to_dict()
    names = ("max_position_embeddings", "n_positions", "max_seq_len")
    return {name: tokens for name in names if (known.get(name) or tokens) < tokens}


def save(kind: str, folder: Path, **changes: Any) -> Path:
    config = config_of(kind, **changes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    return save_shaken(transformers.AutoModelForCausalLM.from_config(config), folder)


def save_shaken(model: Any, folder: Path) -> Path:
    """Norms, biases and sinks are moved off their defaults, and every weight is exact in bf16."""
    with torch.no_grad():
        biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]
        for weight in (*model.parameters(), *(one for one in biases if one.ndim == 1)):
            spread = 0.2 if weight.ndim == 1 else 0.1
            weight.copy_((weight + spread * torch.randn_like(weight)).bfloat16())
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return folder


def load(folder: Path, precision: str = "bf16", **changes: Any) -> Any:
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[precision]
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    return from_pretrained(folder, dtype=dtype, use_kernels=False, **changes)


def _cache_in(result: Any) -> Any:
    return next((result[name] for name in _CACHES if result.get(name) is not None), None)


def record_cached(
    model: Any,
    dump: Path,
    tokens: Sequence[int] = TOKENS,
    steps: Sequence[int] = STEPS,
    positions: bool = False,
    skip: Collection[str] = (),
) -> Path:
    """A model that has no cache gets the whole sequence in one step."""
    names = [name for name in _CACHES if name in inspect.signature(model.forward).parameters]
    carried: dict[str, Any] = {}
    done = 0
    with torch.no_grad():
        probe = model(torch.tensor([tokens[:2]]), use_cache=True)
        has_cache = names and _cache_in(probe) is not None
        with lockstep.record(model, dump, skip):
            for part in torch.tensor([tokens]).split(steps if has_cache else len(tokens), dim=1):
                if positions:
                    carried["position_ids"] = torch.arange(done, done + part.shape[1])[None]
                result = model(part, use_cache=True, **carried)
                carried = {names[0]: _cache_in(result)} if has_cache else {}
                done += part.shape[1]
    return dump
