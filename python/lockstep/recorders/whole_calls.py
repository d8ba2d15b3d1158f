"""Records a module that takes no tokens: each call is a step of one row."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.dump import Dump
from lockstep.module_sites import numbered


def takes_whole_tensors(dump: Dump) -> bool:
    """Whether the dump's model is a module that was described so, even if its input is ids."""
    with suppress(KeyError, OSError, ValueError):
        return (
            json.loads(Path(dump.meta["model"], "config.json").read_bytes())["takes_tokens"]
            is False
        )
    return False


def _save_each(dump: Dump, name: str, arrays: Iterable[Any]) -> None:
    for index, values in enumerate(arrays):
        dump.sites[numbered(name, index)] = None
        if values.dtype.kind == "c":
            values = np.stack([values.real, values.imag], -1)
        dump.save(numbered(name, index), values)


def start_call(dump: Dump, inputs: Iterable[Any]) -> None:
    dump.open_step([0])
    _save_each(dump, "input", inputs)


def finish_call(dump: Dump, outputs: Iterable[Any]) -> None:
    _save_each(dump, "output", outputs)
    dump.finish_step()
