"""Reads a trace as numpy arrays."""

import os
from pathlib import Path
from typing import Any

import h5py
import xxhash
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def load(trace: str | os.PathLike[str]) -> Arrays:
    """An HDF5 trace's datasets by path, such as "tokens" and "layers/3/q_rope"."""
    if Path(trace).is_dir():
        raise ValueError(f"{trace} is a dump folder; convert it with 'lockstep export'")
    arrays: Arrays = {}

    def keep(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        arrays[name] = item[()]
        checksum = item.attrs.get("xxh3_64")
        if checksum is not None and checksum != xxhash.xxh3_64_hexdigest(arrays[name].tobytes()):
            raise ValueError(f"{trace}: '{name}' is damaged: its checksum does not match")

    with h5py.File(trace, "r") as file:
        file.visititems(keep)
    return arrays
