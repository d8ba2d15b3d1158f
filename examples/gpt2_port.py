"""GPT-2 in numpy, as a port to a new engine might start. It dumps tensors under its own names.

Usage: python gpt2_port.py DUMP_FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

LAYERS, HEADS, HEAD_DIM = 12, 12, 64
TOKENS = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]

weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
step = Path(sys.argv[1], "step0")
step.mkdir(parents=True)


def keep(name: str, values: Any) -> Any:
    np.save(step / f"{name}.npy", values)
    return values


def norm(x: Any, name: str) -> Any:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear(x: Any, name: str) -> Any:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def attend(qkv: Any) -> Any:
    q, k, v = qkv.reshape(len(qkv), 3, HEADS, HEAD_DIM).transpose(1, 2, 0, 3)
    scores = q @ k.transpose(0, 2, 1) / HEAD_DIM**0.5
    scores = np.where(np.tri(len(qkv), dtype=bool), scores, -np.inf)
    probs = np.exp(scores - scores.max(-1, keepdims=True))
    return (probs / probs.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(qkv), -1)


ids = keep("tokens", np.array(TOKENS, dtype=np.int32))
x = keep("input", weights["wte.weight"][ids] + weights["wpe.weight"][: len(ids)])
for layer in range(LAYERS):
    h, block = f"h.{layer}", f"block{layer}"
    qkv = keep(f"{block}.qkv", linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"))
    x = x + linear(keep(f"{block}.heads", attend(qkv)), f"{h}.attn.c_proj")
    up = keep(f"{block}.up", linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"))
    x = keep(f"{block}.out", x + linear(keep(f"{block}.gelu", gelu(up)), f"{h}.mlp.c_proj"))
keep("logits", norm(x, "ln_f") @ weights["wte.weight"].T)
