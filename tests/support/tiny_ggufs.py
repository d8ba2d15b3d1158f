"""Random GGUF models of architectures that are not built in, which llama.cpp can run."""

import json

import gguf
import numpy as np

from tests.support.gguf_files import write

VOCAB, HIDDEN, FFN, EXPERTS = 160, 64, 96, 8

_SETTINGS = {
    "block_count": 2,
    "context_length": 256,
    "vocab_size": VOCAB,
    "embedding_length": HIDDEN,
    "feed_forward_length": FFN,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_OF_EXPERTS = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": FFN}
_OF_STATES = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 128,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 2,
}

# Shapes have the outermost axis first. A name with a star has a bias too.
_ATTENTION = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64)}
_HEAD_NORMS = {"attn_q_norm": (16,), "attn_k_norm": (16,)}
_DENSE = {"ffn_gate": (FFN, 64), "ffn_up": (FFN, 64), "ffn_down": (64, FFN)}
_EXPERTS = {f"{name}_exps": (EXPERTS, *shape) for name, shape in _DENSE.items()}
_EXPERTS["ffn_gate_inp"] = (EXPERTS, 64)
_NORMS = {"attn_norm": (64,), "post_attention_norm": (64,)}


def _biased(shapes):
    return {f"{name}*": shape for name, shape in shapes.items()}


_GPT = {"attn_norm": (64,), "attn_qkv": (192, 64), "attn_output": (64, 64), "ffn_norm": (64,)}
_GPT = _biased(_GPT | {"ffn_up": (FFN, 64), "ffn_down": (64, FFN)})
_OF_GPT = {"attention.head_count_kv": 4, "attention.layer_norm_epsilon": 1e-5}
_LATENT = {"attn_norm": (64,), "attn_q_a": (32, 64), "attn_q_a_norm": (32,), "attn_q_b": (128, 32)}
_LATENT |= {"attn_kv_a_mqa": (48, 64), "attn_kv_a_norm": (32,), "attn_output": (64, 64)}
_LATENT |= {"attn_k_b": (4, 32, 16), "attn_v_b": (4, 16, 32), "ffn_norm": (64,)}
_SHARED = {f"{name}_shexp": shape for name, shape in _DENSE.items()}
_MAMBA = {"attn_norm": (64,), "ssm_in": (388, 64), "ssm_conv1d*": (256, 4), "ssm_dt.bias": (4,)}
_MAMBA |= {"ssm_a": (4, 1), "ssm_d": (4, 1), "ssm_norm": (2, 64), "ssm_out": (64, 128)}
_DELTA = {"attn_qkv": (256, 64), "attn_gate": (128, 64), "ssm_conv1d": (256, 4), "ssm_a": (4,)}
_DELTA |= {"ssm_dt.bias": (4,), "ssm_beta": (4, 64), "ssm_alpha": (4, 64), "ssm_norm": (32,)}
_DELTA["ssm_out"] = (64, 128)

_OF_LATENT = (
    _OF_EXPERTS
    | {"leading_dense_block_count": 1, "expert_shared_count": 1, "expert_gating_func": 2}
    | {"expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_scale": 2.5}
    | {"attention.q_lora_rank": 32, "attention.kv_lora_rank": 32, "rope.dimension_count": 16}
    | {"attention.key_length": 48, "attention.value_length": 32, "attention.head_count_kv": 1}
    | {"attention.key_length_mla": 32, "attention.value_length_mla": 16}
)
_INDEXER = {"k_norm*": (64,), "proj": (2, 64), "attn_k": (64, 64), "attn_q_b": (128, 32)}
_STREAMS = {"fn": (24, 256), "base": (24,), "scale": (3,)}

# By architecture, and after a colon its variant: the settings, the tensors outside the layers, and
# those of each layer.
ARCHITECTURES = {
    "gpt2": (_OF_GPT, {"position_embd": (256, 64), "output_norm*": (64,)}, [_GPT] * 2),
    "bloom": (_OF_GPT, {"token_embd_norm*": (64,), "output_norm*": (64,)}, [_GPT] * 2),
    "gpt-oss": (
        _OF_EXPERTS
        | {"attention.sliding_window": 9, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
        | {"rope.scaling.original_context_length": 64},
        {},
        [_NORMS | _biased(_ATTENTION | _EXPERTS) | {"attn_sinks": (4,)}] * 2,
    ),
    "deepseek2": (
        _OF_LATENT,
        {},
        [_LATENT | _DENSE, _LATENT | _EXPERTS | _SHARED | {"exp_probs_b.bias": (EXPERTS,)}],
    ),
    # RoPE turns the end of each head.
    "deepseek2:not absorbed": (
        _OF_LATENT
        | {"attention.key_length": 32, "attention.value_length": 16, "attention.head_count_kv": 4}
        | {"attention.key_length_mla": None, "attention.value_length_mla": None}
        | {"leading_dense_block_count": 2},
        {},
        [_LATENT | _DENSE | {"attn_k_b": None, "attn_v_b": None, "attn_kv_b": (128, 32)}] * 2,
    ),
    "deepseek32": (
        _OF_LATENT
        | {"attention.indexer.head_count": 2, "attention.indexer.key_length": 64}
        | {"attention.indexer.top_k": 48, "leading_dense_block_count": 2},
        {},
        [_LATENT | _DENSE | {f"indexer.{name}": shape for name, shape in _INDEXER.items()}] * 2,
    ),
    "xing4_0": (
        _OF_LATENT
        | {"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 3}
        | {"hyper_connection.epsilon": 1e-3, "leading_dense_block_count": 2},
        {},
        [
            _LATENT
            | _DENSE
            | {
                f"hc_{at}_{name}": shape
                for at in ("attn", "ffn")
                for name, shape in _STREAMS.items()
            }
        ]
        * 2,
    ),
    "maple": (
        _OF_EXPERTS
        | {
            "swiglu_clamp_exp": 0.5,
            "attention.sliding_window": 9,
            "attention.sliding_window_pattern": [True, False],
        },
        {},
        [{"attn_norm": (64,), "ffn_norm": (64,)} | _ATTENTION | _HEAD_NORMS | _EXPERTS] * 2,
    ),
    "mamba2": (
        _OF_STATES,
        {},
        [_MAMBA] * 2,
    ),
    "qwen35": (
        _OF_STATES | {"full_attention_interval": 2, "rope.dimension_sections": [3, 3, 2, 0]},
        {},
        [
            _NORMS | _DENSE | _DELTA,
            _NORMS | _DENSE | _ATTENTION | _HEAD_NORMS | {"attn_q": (128, 64)},
        ],
    ),
}

NEWER_THAN_9222 = "deepseek32", "xing4_0", "maple"


def save(target, architecture, settings, tensors, quantised=False):
    def stored(name, values):
        is_matrix = values.ndim > 1 and values.shape[-1] % 32 == 0
        if not (quantised and is_matrix) or any(word in name for word in ("norm", "_inp", "bias")):
            return values.astype(np.float32)
        kind = gguf.GGMLQuantizationType.Q8_0
        return gguf.quantize(values.astype(np.float32), kind), kind

    fields = {f"{architecture}.{name}": value for name, value in (_SETTINGS | settings).items()}
    fields |= {"general.architecture": architecture, "tokenizer.ggml.model": "no_vocab"}
    return write(target, fields, {name: stored(name, one) for name, one in tensors.items()})


def tiny_gguf(target, architecture, quantised=False):
    settings, outer, layers = ARCHITECTURES[architecture]
    shapes = {"token_embd": (VOCAB, 64), "output_norm": (64,), "output": (VOCAB, 64)} | outer
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items() if shape}
    draw, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = draw.normal(1 if "norm" in name else 0, 0.15, shape)
        if name.endswith(("ssm_a", "ssm_d", ".bias")):
            tensors[name] = -np.abs(values)
            continue
        tensors[f"{name.rstrip('*')}.weight"] = values
        if name.endswith("*"):
            tensors[f"{name[:-1]}.bias"] = draw.normal(0, 0.15, shape[:-1] or shape)
    return save(target, architecture.partition(":")[0], settings, tensors, quantised)


def converted_qwen3_moe(folder, target, change=lambda tensors: None):
    """Of the tiny transformers model, in 8 bits."""
    from safetensors.numpy import load_file

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 4)
    source, tensors = load_file(folder / "model.safetensors"), {}
    for name, values in source.items():
        if ".experts.0." in name:
            values = np.stack([source[name.replace("ts.0.", f"ts.{n}.")] for n in range(EXPERTS)])
        if ".experts." not in name or ".experts.0." in name:
            tensors[names.get_name(name.replace("experts.0.", "experts."), [".weight"])] = values
    change(tensors)
    settings = _OF_EXPERTS | {"block_count": 4, "vocab_size": 320, "expert_feed_forward_length": 32}
    return save(
        target, "qwen3moe", settings | {"attention.layer_norm_rms_epsilon": 1e-6}, tensors, True
    )


def converted_deepseek(folder, target, quantised, **changes):
    """Of the tiny transformers model. The keys' half of kv_b_proj is stored transposed."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    layers, rank = config["num_hidden_layers"], config["kv_lora_rank"]
    plain, turned = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, layers)
    source, tensors = load_file(folder / "model.safetensors"), {}
    for name, values in source.items():
        if ".experts.0." in name:
            values = np.stack([source[name.replace("ts.0.", f"ts.{n}.")] for n in range(EXPERTS)])
        if "kv_b_proj" in name:
            by_head, layer = values.reshape(4, -1, rank), name.split(".")[2]
            tensors[f"blk.{layer}.attn_k_b.weight"] = by_head[:, :plain].swapaxes(1, 2).copy()
            tensors[f"blk.{layer}.attn_v_b.weight"] = by_head[:, plain:].copy()
        elif ".experts." not in name or ".experts.0." in name:
            own = name.replace("experts.0.", "experts.").replace("ion_bias", "ion.bias")
            tensors[names.get_name(own, [".weight", ".bias"])] = values
    settings = _OF_LATENT | {
        "block_count": layers,
        "vocab_size": config["vocab_size"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_norm": True,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": config["v_head_dim"],
    }
    return save(target, "deepseek2", settings | changes, tensors, quantised)


def interleaved(rows):
    """Of heads of 16, as llama.cpp's converter arranges Q and K for a Llama."""
    return rows.reshape(-1, 2, 8, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def converted_granite(folder, target, arranged=interleaved, **changes):
    """Of the tiny transformers model."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, 4), {}
    for name, values in load_file(folder / "model.safetensors").items():
        is_turned = "q_proj" in name or "k_proj" in name
        tensors[names.get_name(name, [".weight", ".bias"])] = (
            arranged(values) if is_turned else values
        )
    settings = {"block_count": 4, "vocab_size": 320, "attention.layer_norm_rms_epsilon": 1e-6}
    settings |= {"attention.scale": config["attention_multiplier"], "logit_scale": 1.0}
    settings["residual_scale"] = config["residual_multiplier"]
    return save(target, "granite", settings | changes, tensors, quantised=True)
