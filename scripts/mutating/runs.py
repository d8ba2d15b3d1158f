"""How a model is run for the survey: a prefill, a chunk, and then token by token."""

import inspect
from pathlib import Path
from typing import Any

import torch

from scripts import tiny_models

# No other axis of a tiny model is as long as the first two, so rows are known by their number.
STEPS = (23, 5, *[1] * 8)


def load(folder: Path) -> Any:
    """Attention and experts are eager, as that is the code whose source can be changed."""
    return tiny_models.load(
        folder, "bf16", attn_implementation="eager", experts_implementation="eager"
    )


def logits_of(model: Any, sequences: int = 1) -> Any:
    ids = (torch.arange(sequences * sum(STEPS)).view(sequences, -1) * 37 + 5) % 251 + 3
    parameters = inspect.signature(model.forward).parameters
    name = next(one for one in ("cache", "past_key_values", "cache_params") if one in parameters)
    cache, logits = None, []
    with torch.no_grad():
        for part in ids.split(STEPS, dim=1):
            result = model(part, use_cache=True, **{name: cache})
            cache = next(one for one in result.values() if hasattr(one, "layers"))
            logits.append(result.logits)
    return torch.cat(logits, dim=1)
