"""Trained models from the Hugging Face cache, and made-up images and sounds for them."""

import json
from pathlib import Path

import numpy as np
import pytest


def cached(name):
    hub = pytest.importorskip("huggingface_hub")
    found = hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(found, str):
        pytest.skip(f"run scripts/download_model.py {name} for this")
    return Path(found).parent


def with_settings(source, target, **settings):
    """A copy of a folder with another config.json. A dictionary updates a part's settings."""
    target.mkdir()
    config = json.loads((source / "config.json").read_text())
    for name, value in settings.items():
        config[name] = config[name] | value if isinstance(value, dict) else value
    (target / "config.json").write_text(json.dumps(config))
    for one in source.iterdir():
        if one.name != "config.json":
            (target / one.name).symlink_to(one)
    return target


def picture(width=640, height=480, seed=0):
    """Smooth colours, with fine detail and hard edges."""
    image = pytest.importorskip("PIL.Image")
    chance = np.random.default_rng(seed)
    smooth = image.fromarray(chance.integers(0, 255, (6, 8, 3), np.uint8)).resize((width, height))
    levels = np.array(smooth) + chance.normal(0, 25, (height, width, 1))
    levels[height // 4 : height // 2, :: width // 9] = 255
    return image.fromarray(levels.clip(0, 255).astype(np.uint8))


def sound(rate, seconds=3):
    """In stereo: a rising tone over a hiss, and a steady one."""
    times = np.arange(rate * seconds) / rate
    hiss = np.random.default_rng(0).normal(0, 0.01, len(times))
    rising = np.sin(2 * np.pi * (200 + 500 * times) * times) + hiss
    return 0.3 * np.stack([rising, np.sin(2 * np.pi * 700 * times)], 1)
