"""What the survey knows of one formula."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Kernel = Callable[..., Any]


@dataclass
class Case:
    formula: Kernel
    inputs: Callable[[], tuple[Any, ...]]  # floats in f32, which the survey casts
    # Each is run in f32 and its result rounded, so that it has no other error than its fault.
    wrong: dict[str, Kernel]
    # Right kernels, beside those that are made from the formula itself.
    fused: Kernel | None = None  # of PyTorch
    mlx: Kernel | None = None  # it takes the mlx.core module first
    triton: str | None = None  # a function in triton_kernels.py
    keeps_f32: set[int] = field(default_factory=set)  # inputs, such as scales


def normal(*shapes: tuple[int, ...], scale: float = 1) -> Callable[[], tuple[Any, ...]]:
    return lambda: tuple(scale * torch.randn(shape) for shape in shapes)


def rounded(x: Any, dtype: Any = torch.bfloat16) -> Any:
    return x.to(dtype).float()


def summed_in_bf16(parts: Any) -> Any:
    total = torch.zeros(())
    for part in parts:
        total = rounded(total + part)
    return total
