"""A text's embedding from its tokens' states, as a folder of sentence-transformers states it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lockstep.calls.requests import read_json
from lockstep.describing.views import CannotDescribe

POOLED, FINAL = "pooled_embedding", "sentence_embedding"  # before and after it is normalised


def _row_at(states: Any, columns: Any) -> Any:
    return states.gather(1, columns[:, None].expand(-1, 1, states.shape[-1]))[:, 0]


# From the states and a mask of [sequence, token, 1]. Several modes are joined in this order.
_MODES: dict[str, Callable[[Any, Any], Any]] = {
    "cls_token": lambda states, _: states[:, 0],
    "max_tokens": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "lasttoken": lambda states, mask: _row_at(
        states, (mask * torch.arange(mask.shape[1], device=mask.device)[:, None]).amax(1)
    ),
}
_SHORT_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}


def _modes_in(file: Path) -> list[str]:
    settings = read_json(file)
    named = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    modes = [_SHORT_NAMES.get(one, one) for one in ([named] if isinstance(named, str) else named)]
    if not modes or not set(modes) <= _MODES.keys():
        raise CannotDescribe(
            f"{file.parent.name}/{file.name} states no pooling that Lockstep knows"
        )
    return modes if "pooling_mode" in settings else [one for one in _MODES if one in modes]


def embeddings_of(folder: Path, states: Any, mask: Any, cut: Callable[[str, Any], Any]) -> None:
    """Gives each to cut(name, tensor), which returns the tensor to go on with."""
    if not (folder / "modules.json").exists():
        raise CannotDescribe("it has a text's embedding, and no modules.json that says how to pool")
    listed = json.loads((folder / "modules.json").read_bytes())
    paths = {one["type"].rpartition(".")[2]: one["path"] for one in listed}
    if others := (paths.keys() - {"Transformer", "Normalize"}) ^ {"Pooling"}:
        raise CannotDescribe(
            f"modules.json must list Pooling and at most Normalize: see {min(others)}"
        )
    mask = torch.ones_like(states[..., :1], dtype=torch.long) if mask is None else mask[..., None]
    modes = _modes_in(folder / paths["Pooling"] / "config.json")
    pooled = cut(POOLED, torch.cat([_MODES[one](states, mask) for one in modes], -1))
    cut(FINAL, torch.nn.functional.normalize(pooled, dim=-1) if "Normalize" in paths else pooled)
