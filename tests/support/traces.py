"""Reads and writes traces with h5py alone, as another engine's author would."""

from contextlib import contextmanager

import h5py
import numpy as np

ROW_COLUMNS = ("tokens", "positions", "steps", "sequences")


def read(path):
    arrays = {}

    def keep(name, item):
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with h5py.File(path) as file:
        file.visititems(keep)
    return arrays


def attributes(path):
    with h5py.File(path) as file:
        return dict(file.attrs)


def write(path, arrays, **root):
    with h5py.File(path, "w") as file:
        file.attrs.update({"format_version": 1, **root})
        for name, values in arrays.items():
            file[name] = values
    return path


def one_step(tokens):
    zeros = np.zeros(len(tokens), np.int32)
    return dict(zip(ROW_COLUMNS, (tokens, np.arange(len(tokens)), zeros, zeros), strict=True))


@contextmanager
def editing(path):
    """Gives the trace's arrays and attributes, and writes them back without checksums."""
    arrays, root = read(path), attributes(path)
    yield arrays, root
    write(path, arrays, **root)
