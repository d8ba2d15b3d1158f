"""Makes one layer of a loaded transformers model wrong, whatever its architecture."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from lockstep.module_sites import ModuleWatcher
from scripts.tiny_models import TOKENS


@dataclass
class Fault:
    name: str
    layer: int
    planted: Callable[[], AbstractContextManager[Any]]


@contextmanager
def _enlarged(weight: Any) -> Iterator[None]:
    right = weight.data
    weight.data = right * 1.15
    try:
        yield
    finally:
        weight.data = right


def _modules(model: Any) -> Iterator[tuple[str, int, Any]]:
    """With their paths and layers. One that several layers share comes with the first of them."""
    seen: set[Any] = set()
    for index, layer in enumerate(ModuleWatcher(model, lambda *site: site[-1]).layers):
        for path, module in layer.named_modules(seen, f"{index}"):
            yield path, index, module


def wrong_weights(model: Any) -> Iterator[Fault]:
    """One tensor is 15% too large."""
    seen = set()
    for path, layer, module in _modules(model):
        for name, weight in module.named_parameters(path, recurse=False):
            if weight not in seen:
                seen.add(weight)
                yield Fault(name, layer, partial(_enlarged, weight))


def wrong_settings(model: Any) -> Iterator[Fault]:
    """A module's scale, cap or other factor is half as large again, or its epsilon is 0.1."""
    for path, layer, module in _modules(model):
        for name, value in vars(module).items():
            if isinstance(value, float) and value > 0:
                wrong = 1.5 * value if value > 1e-3 else 0.1
                yield Fault(f"{path}.{name}", layer, partial(patch.object, module, name, wrong))


def that_matter(model: Any, faults: Iterator[Fault], seed: str) -> Iterator[Fault]:
    """In a seeded order, those that change the logits. Much of a model may never run."""

    def logits() -> Any:
        with torch.no_grad():
            return model(torch.tensor([TOKENS]), use_cache=False).logits

    right, shuffled = logits(), list(faults)
    random.Random(seed).shuffle(shuffled)
    for fault in shuffled:
        with fault.planted():
            matters = not torch.equal(logits(), right)
        if matters:
            yield fault
