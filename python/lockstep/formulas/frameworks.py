"""Takes the tensors of other frameworks as PyTorch's, with their types."""

from typing import Any

import numpy as np
import torch


def framework_of(array: Any) -> str:
    return str(type(array).__module__.partition(".")[0])


def as_tensor(item: Any) -> Any:
    """What is no array stays as it is."""
    if isinstance(item, torch.Tensor) or not (hasattr(item, "dtype") and hasattr(item, "shape")):
        return item
    name = str(item.dtype).rpartition(".")[2]
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no type {name}")
    if name.startswith(("bfloat", "float8")):  # which numpy lacks, and f32 holds exactly
        is_mlx = framework_of(item) == "mlx"
        item = item.astype(item.__array_namespace__().float32 if is_mlx else np.float32)
    return torch.from_numpy(np.array(item)).to(dtype)
