"""Writes a dump folder, a step at a time. docs/your-engine.md describes it."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lockstep.module_sites import FILES_OF_A_STEP

PathLike = str | os.PathLike[str]

_PRECISIONS = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
PRECISIONS = list(_PRECISIONS.values())  # from the finest to the coarsest


def coarsest_precision(dtypes: Collection[Any]) -> str:
    names = {str(dtype).rpartition(".")[2] for dtype in dtypes} or {"float32"}
    if others := names - _PRECISIONS.keys():
        raise ValueError(f"lockstep.record takes no model of {min(others)}")
    return _PRECISIONS[max(names, key=list(_PRECISIONS).index)]


def _folder_of(source: PathLike) -> Path | None:
    """Of a path, or of a name in the Hugging Face cache that has only one revision there."""
    if Path(source).exists():
        return Path(source)
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(str(source), "config.json")
        if isinstance(config, str) and len(list(Path(config).parents[1].iterdir())) == 1:
            return Path(config).parent
    return None


def checksums_in(folder: Path) -> dict[str, str]:
    files = (*folder.glob("step*/*.npy"), *folder.glob("step*/call.json"))
    return {
        file.relative_to(folder).as_posix(): xxhash.xxh3_64_hexdigest(file.read_bytes())
        for file in files
    }


@dataclass
class Request:
    """One sequence's share of a forward call."""

    key: Hashable
    cached: int  # the tokens that it has before this call
    rows: int
    source: Hashable | None = None  # another sequence, whose first tokens those are


class Dump:
    """From its first step it is unfinished, until `finish` is called."""

    def __init__(self, folder: PathLike, source: PathLike | None, skip: Collection[str]) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        if any(self.folder.iterdir()):
            raise FileExistsError(f"{self.folder} is not empty")
        self.meta: dict[str, Any] = {"qk_order": "halves"}
        if source and (found := _folder_of(source)):
            self.meta["model"] = str(found.resolve())
        self.skip = skip
        self.is_of_calls = False  # with named inputs, in place of tokens
        self.step = -1
        self.rows = 0
        self.lengths: dict[Hashable, int] = {}  # by sequence, after this step
        self.ends: list[list[int]] = []  # by step: the last row of each of its sequences
        self.sites: dict[str, None] = {}  # of a module that takes no tokens: its inputs and outputs
        self._copies: dict[Hashable, tuple[Hashable, int]] = {}  # made since the last step
        self._steps_ended = 0
        self._tensors: dict[str, None] = {}  # of the engine's own names, in order
        self._uses: Counter[str] = Counter()

    def open_step(self, tokens: Any) -> None:
        """For a caller that saves the step's sequences, forks and rewinds itself."""
        self.open_call()
        self.rows = len(tokens)
        self.save("tokens", tokens)

    def open_call(self) -> None:
        """A step that has no tokens, but a model's inputs by their names."""
        (self.folder / "UNFINISHED").touch()
        self.step += 1
        self.rows = 1
        self._uses.clear()
        self.file_of("").parent.mkdir()

    def start_step(self, tokens: Any, requests: Sequence[Request], positions: Any = None) -> None:
        lengths = dict(self.lengths)
        owners = [one.key if one.source is None else one.source for one in requests]
        if any(one.cached > lengths.get(key, 0) for one, key in zip(requests, owners, strict=True)):
            raise ValueError("the cache holds tokens from before lockstep.record began")
        self.open_step(tokens)
        if positions is not None:
            self.save("positions", positions)
        self.lengths |= {one.key: one.cached + one.rows for one in requests}
        number = {key: index for index, key in enumerate(self.lengths)}
        numbers = [number[one.key] for one in requests]
        if any(numbers):
            self.save("sequences", np.repeat(numbers, [one.rows for one in requests]))
        self.ends.append([*np.cumsum([one.rows for one in requests if one.rows]) - 1])
        # A step's forks apply at once, so none may start from another.
        copies, rewinds = dict(self._copies), []
        for one, owner in zip(requests, owners, strict=True):
            if owner != one.key:
                copies[one.key] = self._origin_of(owner), one.cached
            elif one.cached < lengths.get(one.key, 0):
                rewinds.append([number[one.key], one.cached])
        self._copies.clear()
        forks = [[number[key], number[source], kept] for key, (source, kept) in copies.items()]
        for name, events in (("fork", forks), ("rewind", rewinds)):
            if events:
                self.save(name, events)

    def copy_sequence(self, source: Hashable) -> int:
        """Returns the key of a new sequence that holds what `source` holds now."""
        key = len(self.lengths)
        self.lengths[key] = self.lengths[source]
        self._copies[key] = self._origin_of(source), self.lengths[source]
        return key

    def _origin_of(self, key: Hashable) -> Hashable:
        return self._copies[key][0] if key in self._copies else key

    def file_of(self, name: str, step: int | None = None) -> Path:
        return self.folder / f"step{self.step if step is None else step}" / f"{name}.npy"

    def save(self, name: str, values: Any) -> None:
        np.save(self.file_of(name), values)

    def save_call(self, call: dict[str, Any]) -> None:
        self.file_of("call").with_suffix(".json").write_text(json.dumps(call))

    def save_logits(self, values: Any, rows: Any = None) -> None:
        """By default they are of the step's last rows."""
        values = values.reshape(-1, values.shape[-1])
        self.save("logits.rows", np.arange(self.rows)[-len(values) :] if rows is None else rows)
        self.save("logits", values)

    def keep(self, name: str, values: Any) -> None:
        """Under the engine's own name. Lockstep finds out by value what it is."""
        if name in self.skip or values.dtype.kind not in "fiu":
            return
        if self.rows > 1 and self.rows not in values.shape:
            return
        name = re.sub(r"[^\w.-]+", ".", name).strip(".")[-200:] or "output"
        if name in FILES_OF_A_STEP or re.fullmatch(r"logits|(in|out)put\d*|.*\.rows", name):
            name += ".out"
        self._uses[name.lower()] += 1  # some file systems ignore case
        if earlier := self._uses[name.lower()] - 1:
            name += f".call{earlier}"
        self._tensors[name] = None
        self.save(name, values)

    def finish_step(self) -> None:
        if self._tensors or self.sites:
            self.meta |= {
                "tensors": list(self._tensors),
                "sites": " ".join(self.sites or ["logits"]),
            }
        self.save_meta()
        self._steps_ended += 1

    def finish(self) -> None:
        """Seals the dump, so that what happens to it later is not blamed on the engine."""
        self.save_meta()
        if self._steps_ended <= self.step:  # the caller has caught an error and gone on
            return
        self.meta["sealed"] = True
        self.save_meta()
        files = checksums_in(self.folder)
        (self.folder / "seal.json").write_text(json.dumps({"meta": self.meta, "files": files}))
        (self.folder / "UNFINISHED").unlink(missing_ok=True)

    def save_meta(self) -> None:
        (self.folder / "meta.json").write_text(json.dumps(self.meta))
