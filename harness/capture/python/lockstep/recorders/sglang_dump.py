"""Turns what SGLang's own dumper wrote into a dump folder."""

import json
import re
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.dump import PathLike, coarsest_precision
from lockstep.serving.passes import Asked, Share

NOTE = "lockstep_note"  # which the plugin adds to each step

_FILE = re.compile(r"step=(\d+)___rank=(\d+)___dump_index=(\d+)___name=(.+?)(___\w+=.*)?\.pt")
_OF_MODULES = "non_intrusive__"
_OF_BATCH = ("input_ids", "positions", "seq_lens", "req_pool_indices")
_NO_PLUGIN = "SGLang's dumper does not say, unless Lockstep is installed beside it"

Files = list[tuple[str, Path]]  # with their names, in the order in which they were written


def _files_in(folder: Path) -> dict[int, dict[int, Files]]:
    """By rank and step."""
    found = [
        (parts, file) for file in folder.rglob("*.pt") if (parts := _FILE.fullmatch(file.name))
    ]
    if len({file.parent for _, file in found}) != 1:
        raise ValueError(f"{folder} must hold the .pt files of just one run of SGLang's dumper")
    ranks: dict[int, dict[int, Files]] = defaultdict(lambda: defaultdict(list))
    for parts, file in sorted(found, key=lambda one: int(one[0][3])):
        ranks[int(parts[2])][int(parts[1])].append((parts[4], file))
    return ranks


def _load(file: Path, part: str = "value") -> Any:
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True)[part]
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"{file} is damaged, or is still being written") from error


def _note_for(batch: dict[str, Any]) -> dict[str, Any]:
    """As much of a note as the dumper's own files give. Rows are flat, and a request's last one is
    at the position before its length."""
    positions, shares, first = batch["positions"].tolist(), [], 0
    keys = batch.get("rids") or batch["req_pool_indices"].tolist()
    for key, length in zip(keys, batch["seq_lens"].tolist(), strict=True):
        if length - 1 not in positions[first:]:
            raise ValueError(f"positions do not fit seq_lens; which drafts counted, {_NO_PLUGIN}")
        rows = list(range(first, positions.index(length - 1, first) + 1))
        shares.append({"request": str(key), "rows": rows, "cached": length - len(rows)})
        first += len(rows)
    unknown = {"prompt": [], "settings": {}}
    obstacle = {"obstacle": f"with cached tokens (which ones, {_NO_PLUGIN})"}
    return {
        "asked": {one["request"]: unknown | (obstacle if one["cached"] else {}) for one in shares},
        "rows": {one["request"]: one["rows"] for one in shares},
        "logit_rows": [one["rows"][-1] for one in shares],
        "shares": shares,
        "overwritten": [],
    }


def _replay_step(recording: Any, files: Files, note: dict[str, Any] | None) -> set[Any]:
    """Returns the types of its tensors."""
    import torch

    from lockstep.serving.taps import OF_LOGITS

    batch = {name: _load(file) for name, file in reversed(files) if name in (*_OF_BATCH, "rids")}
    logits = [file for name, file in files if name.endswith("next_token_logits")]
    if not (logits and batch.keys() >= {*_OF_BATCH}):
        raise ValueError(
            "a step lacks its batch or logits; set DUMPER_NON_INTRUSIVE_MODE=all, and give "
            "--disable-decode-cuda-graph and --disable-prefill-cuda-graph"
        )
    note = note or _note_for(batch)
    for request, asked in note["asked"].items():
        recording.admit(request, partial(Asked, **asked))
    slots = torch.tensor(note["overwritten"], dtype=torch.int64)
    recording.begin(batch["input_ids"], batch["positions"], note["rows"], slots)
    dtypes = set()
    for name, file in files:
        is_wanted = name.startswith(_OF_MODULES) and not any(one in name for one in OF_LOGITS)
        if is_wanted and file not in logits and isinstance(value := _load(file), torch.Tensor):
            dtypes |= {value.dtype} & {torch.float16, torch.bfloat16}
            recording.keep(iter([(name.removeprefix(_OF_MODULES), value)]))
    recording.keep_logits(_load(logits[-1]), note["logit_rows"])
    shares = [Share(**one) for one in note["shares"] if recording.records(one["request"])]
    for share in shares:
        share.slots = None if share.slots is None else np.array(share.slots, np.int64)
    recording.end(shares)
    return dtypes


def _convert(steps: dict[int, Files], dump: Any, notes: dict[int, Any]) -> None:
    from lockstep.serving.recording import Options, Recording

    recording = Recording(dump, Options(max_bytes=sys.maxsize))
    with recording.stopping_on_error():
        dtypes: set[Any] = set()
        # A step without a note is of a draft model, or of a pass that was cut short.
        for step in sorted(notes or steps):
            dtypes |= _replay_step(recording, steps[step], notes.get(step))
        recording.declare(
            next((note["meta"] for note in notes.values()), None)
            or {
                "backend": "SGLang",
                "precision": coarsest_precision(dtypes),
                "sampling": {f"what it chose, {_NO_PLUGIN}": True},
            }
        )
    if error := recording.stop()["error"]:
        raise ValueError(error)


def from_sglang(dumped: PathLike, folder: PathLike, source: PathLike | None = None) -> Path:
    """`dumped` is DUMPER_DIR, or one run in it. `source` is the model's folder, if it has moved."""
    from lockstep.serving.recording import open_dump

    ranks = _files_in(Path(dumped))
    for rank, steps in sorted(ranks.items()):
        files = [one for step in steps.values() for one in step]
        notes = [json.loads(_load(file)) for name, file in files if name == NOTE]
        of_dumper = _load(files[0][1], "meta")
        model = source or (notes[0]["source"] if notes else of_dumper.get("tokenizer_path"))
        dump = open_dump(folder, model, rank, of_dumper.get("world_size", len(ranks)), ())
        _convert(steps, dump, {note["step"]: note for note in notes if "step" in note})
    return Path(folder)


def main() -> None:
    """The lockstep program runs this, with DUMPED FOLDER INPUT OUTPUT."""
    dumped, folder, _, output = sys.argv[1:]
    try:
        from_sglang(dumped, folder)
    except (OSError, ValueError) as error:
        Path(output).write_text(str(error), encoding="utf-8")
        sys.exit(2)
    Path(output).touch()
