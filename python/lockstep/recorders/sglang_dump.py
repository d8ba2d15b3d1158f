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


def _note_for(batch: dict[str, Any], lengths: dict[str, int]) -> dict[str, Any]:
    """As much of a note as the dumper's own files give. Rows are flat, and a request's last one is
    at the position before its length. `lengths` are those of the requests so far."""
    positions, shares, first = batch["positions"].tolist(), [], 0
    keys = batch.get("rids") or batch["req_pool_indices"].tolist()
    for key, length in zip(keys, batch["seq_lens"].tolist(), strict=True):
        if length - 1 not in positions[first:]:
            raise ValueError(f"positions do not fit seq_lens; which drafts counted, {_NO_PLUGIN}")
        rows = list(range(first, positions.index(length - 1, first) + 1))
        if length - len(rows) not in (0, lengths.get(str(key))):
            raise ValueError(
                f"some tokens were never dumped; which ones, {_NO_PLUGIN}, so install it or give "
                "--disable-radix-cache"
            )
        lengths[str(key)] = length
        shares.append({"request": str(key), "rows": rows, "cached": length - len(rows)})
        first += len(rows)
    return {
        "asked": {one["request"]: {"prompt": [], "settings": {}} for one in shares},
        "rows": {one["request"]: one["rows"] for one in shares},
        "logit_rows": [one["rows"][-1] for one in shares],
        "shares": shares,
        "overwritten": [],
    }


def _replay_step(recording: Any, files: Files, note: Any, lengths: dict[str, int]) -> set[Any]:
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
    note = note or _note_for(batch, lengths)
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


def _notes_in(steps: dict[int, Files]) -> dict[int, Any]:
    """By step. A step may lack one only if it is the last, or a draft model's."""
    files = (file for step in steps.values() for name, file in step if name == NOTE)
    notes = [json.loads(_load(file)) for file in files]
    if error := next((note["error"] for note in notes if "error" in note), None):
        raise ValueError(f"Lockstep's plugin stopped early: {error}")
    by_step = {note["step"]: note for note in notes if "step" in note}
    lacking = set(range(min(by_step, default=max(steps)), max(steps))) - by_step.keys()
    if lacking and not notes[0]["has_drafts"]:
        raise ValueError(f"the dumper did not write all the files of step {min(lacking)}")
    return by_step


def _convert(steps: dict[int, Files], dump: Any, notes: dict[int, Any]) -> None:
    from lockstep.serving.recording import Options, Recording

    recording = Recording(dump, Options(max_bytes=sys.maxsize))
    with recording.stopping_on_error():
        dtypes: set[Any] = set()
        lengths: dict[str, int] = {}
        for step in sorted(notes or steps):
            dtypes |= _replay_step(recording, steps[step], notes.get(step), lengths)
        sampling = {f"what it chose, {_NO_PLUGIN}": True}
        known = {"backend": "SGLang", "precision": coarsest_precision(dtypes), "sampling": sampling}
        recording.declare(notes[min(notes)]["meta"] if notes else known)
    if error := recording.stop()["error"]:
        raise ValueError(error)


def from_sglang(dumped: PathLike, folder: PathLike, source: PathLike | None = None) -> Path:
    """`dumped` is DUMPER_DIR, or one run in it. `source` is the model's folder, if it has moved."""
    from lockstep.serving.recording import open_dump

    ranks = _files_in(Path(dumped))
    for rank, steps in sorted(ranks.items()):
        notes, of_dumper = _notes_in(steps), _load(steps[min(steps)][0][1], "meta")
        named = notes[min(notes)]["source"] if notes else of_dumper.get("tokenizer_path")
        count = of_dumper.get("world_size", len(ranks))
        _convert(steps, open_dump(folder, source or named, rank, count, ()), notes)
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
