"""Runs the tiny models of tiny_models.py under mlx-lm."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

import lockstep
from scripts.tiny_models import STEPS, TOKENS  # and with it torch, which must come before MLX

import mlx.core as mx  # isort: skip
from mlx_lm.models.cache import make_prompt_cache  # isort: skip
from mlx_lm.utils import load_model, quantize_model, save_model  # isort: skip


def _settings_of(folder: Path) -> dict[str, Any]:
    """mlx-lm reads older names of some settings than transformers writes."""
    config = transformers.AutoConfig.from_pretrained(folder)
    written = json.loads((folder / "config.json").read_text())
    rope = written.get("rope_parameters") or {}
    older: dict[str, Any] = {"head_dim": 16, "n_ctx": 1024, "rope_scaling": None}
    older |= {name: getattr(config, name) for name in config.attribute_map if hasattr(config, name)}
    older |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return older | dict(written)


def load(folder: Path, precision: str = "bf16", **changes: Any) -> Any:
    model = load_model(folder, model_config=_settings_of(folder) | changes)[0]
    model.set_dtype({"f32": mx.float32, "bf16": mx.bfloat16}[precision])
    return model


def convert(source: Path, target: Path, bits: int | None = 4) -> Path:
    """As mlx_lm.convert does, which needs a tokenizer."""
    model = load(source, "f32")
    config = json.loads((source / "config.json").read_text())
    if bits:
        model, config = quantize_model(model, config, 32, bits, quant_predicate=lambda *_: True)
    save_model(target, model)
    (target / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "generation_config.json", target)
    return target


def record_cached(
    model: Any, dump: Path, tokens: Sequence[int] = TOKENS, steps: Sequence[int] = STEPS
) -> Path:
    cache, done = make_prompt_cache(model), 0
    with lockstep.record(model, dump):
        for rows in steps:
            model(mx.array([tokens[done : done + rows]]), cache=cache)
            done += rows
    return dump
