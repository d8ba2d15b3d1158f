"""Writes GGUF files with the gguf package, which shares no code with Lockstep."""

import json

import gguf
import numpy as np

Kind = gguf.GGUFValueType


def write(target, fields, tensors):
    """A tensor is an array, or a pair of raw bytes and their type. None is left out."""
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"))
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(
                name, value, Kind.UINT32 if type(value) is int else Kind.get_type(value)
            )
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def tensors_of(source):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(source).tensors}


def rewrite(source, target, settings=(), tensors=()):
    """Copies a model with some settings and tensors replaced."""
    reader = gguf.GGUFReader(source)
    fields = {
        name: field.contents()
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    }
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return write(target, {**fields, **dict(settings)}, {**stored, **dict(tensors)})


def random_rows(kind, rows, width, seed=0, largest=np.inf):
    """Random bytes and their type, without the blocks that hold a value of that size or NaN."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    random, count, kept = np.random.default_rng(seed), rows * width // values, []
    while sum(map(len, kept)) < count:
        blocks = random.integers(1, 256, (4 * count, size), np.uint8)
        with np.errstate(all="ignore"):
            kept.append(blocks[(abs(gguf.dequantize(blocks, kind)) < largest).all(axis=1)])
    return np.concatenate(kept)[:count].reshape(rows, -1), kind


def byte_level_fields(tokenizer, pre_tokenizer):
    """The GGUF form of a `tokenizers` tokenizer."""
    pieces = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    added = tokenizer.get_added_tokens_decoder()
    fields = {
        "model": "gpt2",
        "pre": pre_tokenizer,
        "tokens": pieces,
        "token_type": [3 if index in added else 1 for index in range(len(pieces))],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "add_bos_token": bool(tokenizer.encode("").ids),
        "scores": None,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def convert_llama(folder, target, pre_tokenizer):
    """An unsharded Llama folder as f16 GGUF."""
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    special = gguf.SpecialVocab(folder)
    fields = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        **byte_level_fields(Tokenizer.from_file(str(folder / "tokenizer.json")), pre_tokenizer),
        "tokenizer.chat_template": special.chat_template,
        "tokenizer.ggml.eos_token_id": special.special_token_ids.get("eos"),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.half().numpy() if tensor.ndim == 2 else tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            pairs = np.arange(len(values)).reshape(-1, 2, head_dim // 2)
            values = values[pairs.transpose(0, 2, 1).ravel()]
        tensors[names.get_name(name, try_suffixes=[".weight"])] = values
    return write(target, fields, tensors)


def _renamed(folder, architecture, layers, keeps):
    """Its tensors in f16, by llama.cpp's names. Only those for which keeps(name) is true."""
    from safetensors.torch import load_file

    names, tensors = gguf.get_tensor_name_map(architecture, layers), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer = next((int(word) for word in name.split(".") if word.isdecimal()), 0)
        if (
            name := layer < layers
            and keeps(name)
            and names.get_name(name, try_suffixes=[".weight", ".bias"])
        ):
            is_a_matrix = tensor.ndim == 2 and not ("position" in name or "types" in name)
            tensors[name] = (tensor.half() if is_a_matrix else tensor.float()).numpy()
    return tensors


def convert_bert(folder, target, pooling):
    config = json.loads((folder / "config.json").read_text())
    pieces = (folder / "vocab.txt").read_text().splitlines()
    fields = {
        "general.architecture": "bert",
        "bert.block_count": config["num_hidden_layers"],
        "bert.context_length": config["max_position_embeddings"],
        "bert.embedding_length": config["hidden_size"],
        "bert.feed_forward_length": config["intermediate_size"],
        "bert.attention.head_count": config["num_attention_heads"],
        "bert.attention.layer_norm_epsilon": config["layer_norm_eps"],
        "bert.attention.causal": False,
        "bert.pooling_type": int(gguf.PoolingType[pooling]),
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.token_type_count": 2,
        "tokenizer.ggml.tokens": [
            one if one[0] + one[-1] == "[]" else one[2:] if one[:2] == "##" else f"\u2581{one}"
            for one in pieces
        ],
    }
    layers = config["num_hidden_layers"]
    tensors = _renamed(folder, gguf.MODEL_ARCH.BERT, layers, lambda name: "pooler" not in name)
    return write(target, fields, tensors)


def convert_idefics3_tower(folder, target, longest_edge):
    config = json.loads((folder / "config.json").read_text())
    vision = config["vision_config"]
    fields = {
        "general.architecture": "clip",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
        "clip.vision.projection_dim": config["text_config"]["hidden_size"],
        "clip.vision.image_size": vision["image_size"],
        "clip.vision.preproc_image_size": longest_edge,
        "clip.vision.patch_size": vision["patch_size"],
        "clip.vision.embedding_length": vision["hidden_size"],
        "clip.vision.feed_forward_length": vision["intermediate_size"],
        "clip.vision.block_count": vision["num_hidden_layers"],
        "clip.vision.attention.head_count": vision["num_attention_heads"],
        "clip.vision.attention.layer_norm_epsilon": vision["layer_norm_eps"],
        "clip.vision.projector.scale_factor": config["scale_factor"],
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
    }
    layers = vision["num_hidden_layers"]
    tensors = _renamed(folder, gguf.MODEL_ARCH.MMPROJ, layers, lambda name: "text" not in name)
    return write(target, fields, tensors)
