"""Loads and records transformers models. Importing it skips a test module without them."""

import inspect
import tempfile

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
lockstep = pytest.importorskip("lockstep")

TOKENS = [(index * 37 + 5) % 251 for index in range(48)]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def load(folder, dtype=torch.float32, attention="eager"):
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    return from_pretrained(folder, dtype=dtype, attn_implementation=attention)


def run_recorded(model, tokens, tmp_path, steps=None, skip=()):
    cache, rest = transformers.DynamicCache(config=model.config), torch.tensor([tokens])
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    with torch.no_grad(), lockstep.record(model, tempfile.mkdtemp(dir=tmp_path), skip) as dump:
        for part in rest.split(steps or len(tokens), dim=1):
            model(part.to(model.device), **{keyword: cache})
    return dump
