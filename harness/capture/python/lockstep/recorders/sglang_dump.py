"""Turns what SGLang's own dumper wrote into a dump folder."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.dump import Dump, PathLike, Request, coarsest_precision

_FILE = re.compile(r"step=(\d+)___rank=(\d+)___dump_index=(\d+)___name=(.+?)(___\w+=.*)?\.pt")
_OF_MODULES = "non_intrusive__"
_OF_BATCH = ("input_ids", "positions", "seq_lens", "req_pool_indices")


def _files_by_step(folder: Path) -> list[list[tuple[str, Path]]]:
    """With their names, in the order in which they were written."""
    found = [
        (parts, file) for file in folder.rglob("*.pt") if (parts := _FILE.fullmatch(file.name))
    ]
    if len({file.parent for _, file in found}) != 1:
        raise ValueError(f"{folder} must hold the .pt files of just one run of SGLang's dumper")
    if any(int(parts[2]) > 0 for parts, _ in found):
        raise ValueError(f"{folder} is of several ranks, and Lockstep takes only one")
    steps = defaultdict(list)
    for parts, file in sorted(found, key=lambda one: int(one[0][3])):
        steps[int(parts[1])].append((parts[4], file))
    return [steps[number] for number in sorted(steps)]


def _value_in(file: Path) -> Any:
    import torch

    return torch.load(file, map_location="cpu", weights_only=True)["value"]


def _requests_in(batch: dict[str, Any]) -> list[Request]:
    """Rows are flat. A request's last one is at the position before its length."""
    positions, requests, first = batch["positions"].tolist(), [], 0
    keys = batch.get("rids") or batch["req_pool_indices"].tolist()
    for key, length in zip(keys, batch["seq_lens"].tolist(), strict=True):
        if length - 1 not in positions[first:]:
            raise ValueError("SGLang's positions do not fit its seq_lens; is it speculating?")
        rows = positions.index(length - 1, first) + 1 - first
        requests.append(Request(key, length - rows, rows))
        first += rows
    return requests


def from_sglang(dumped: PathLike, folder: PathLike, source: PathLike | None = None) -> Path:
    """`dumped` is DUMPER_DIR, or one run in it. `source` is the model's folder."""
    import torch

    from lockstep.recorders.torch_taps import as_array

    steps = _files_by_step(Path(dumped))
    dump = Dump(folder, source, ())
    dump.meta["backend"] = "SGLang"
    dtypes = set()
    for files in steps:
        batch = {
            name: _value_in(file) for name, file in reversed(files) if name in (*_OF_BATCH, "rids")
        }
        logits = [file for name, file in files if name.endswith("next_token_logits")]
        if not (logits and batch.keys() >= {*_OF_BATCH}):
            raise ValueError(
                "the dump lacks a batch or its logits; set DUMPER_NON_INTRUSIVE_MODE=all"
            )
        requests = _requests_in(batch)
        if any(one.cached > dump.lengths.get(one.key, 0) for one in requests):
            raise ValueError(
                "some tokens were never dumped; give --disable-radix-cache and --disable-cuda-graph"
            )
        ends = np.cumsum([one.rows for one in requests])
        tokens, positions = (as_array(batch[name])[: ends[-1]] for name in _OF_BATCH[:2])
        dump.start_step(tokens, requests, positions)
        for name, file in files:
            value = None if name in batch or file in logits else _value_in(file)
            if isinstance(value, torch.Tensor) and value.shape[:1] == batch["input_ids"].shape:
                dtypes |= {value.dtype} & {torch.float16, torch.bfloat16}
                dump.keep(name.removeprefix(_OF_MODULES), as_array(value[: ends[-1]]))
        dump.save_logits(as_array(_value_in(logits[-1]))[: len(ends)], ends - 1)
        dump.meta["precision"] = coarsest_precision(dtypes)
        dump.finish_step()
    dump.finish()
    return dump.folder
