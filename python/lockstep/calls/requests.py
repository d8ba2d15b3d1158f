"""Reads a dump of calls, and joins the steps of each request into the one uncached call that they
stand for. docs/beyond-text.md describes the files."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.describing.views import CannotDescribe

# Of these, a step has a value for each of its own tokens.
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise CannotDescribe(f"{file.name}: {error}") from None
    if not isinstance(content, dict):
        raise CannotDescribe(f"{file.name} must hold an object")
    return content


def read_array(file: Path) -> Any:
    try:
        return np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise CannotDescribe(f"{file.parent.name}/{file.name}: {error}") from None


@dataclass
class Step:
    files: dict[str, Path]  # by name
    call: dict[str, Any]  # its call.json

    def tokens(self) -> int:
        """Those that it feeds the decoder."""
        name = next((name for name in _TOKENS if name in self.files), None)
        return int(read_array(self.files[name]).shape[1]) if name and "cached" in self.call else 0


def joined(pieces: list[Any], shape: tuple[int, ...]) -> Any:
    """An array of that shape from what several steps gave, or None if they do not make one up."""
    # What is the same in every step, such as the keys of cross-attention, may come again.
    whole = [one for one in pieces if one.shape == shape]
    if whole or len(pieces) == 1:
        return (
            whole[0]
            if whole
            else pieces[0].reshape(shape)
            if _squeezed(pieces[0].shape) == _squeezed(shape)
            else None
        )
    for axis, size in enumerate(shape):
        others = shape[:axis] + shape[axis + 1 :]
        if (
            all(
                one.ndim == len(shape) and one.shape[:axis] + one.shape[axis + 1 :] == others
                for one in pieces
            )
            and sum(one.shape[axis] for one in pieces) == size
        ):
            return np.concatenate(pieces, axis)
    return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass
class Request:
    steps: list[Step]

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for step in self.steps for name in step.files))

    def files_of(self, name: str) -> list[Path]:
        return [step.files[name] for step in self.steps if name in step.files]

    def pieces_of(self, name: str) -> list[Any]:
        return [read_array(file) for file in self.files_of(name)]

    def decoding_steps(self) -> list[Step]:
        return [step for step in self.steps if "cached" in step.call]

    def settings(self) -> dict[str, Any]:
        """Its arguments that are no tensors."""
        return {
            key: one for step in self.steps for key, one in step.call.get("arguments", {}).items()
        }

    def most_calls(self) -> Counter[str]:
        """Of each module, in any one step."""
        most: Counter[str] = Counter()
        for step in self.steps:
            most |= Counter(step.call.get("calls", {}))
        return most

    def input_named(self, name: str, is_of_the_decoder: bool) -> Any:
        pieces, steps = self.pieces_of(name), self.decoding_steps()
        sizes = [step.tokens() for step in steps]
        if len(steps) < 2 or not is_of_the_decoder:
            return pieces[0]
        axis = 1 if name.endswith("embeds") else -1
        own = [read_array(step.files[name]) for step in steps if name in step.files]
        lengths = [one.shape[axis] if one.ndim > 1 else 0 for one in own]
        if lengths == sizes:
            return np.concatenate(own, axis)
        if (
            lengths[-1:] == [sum(sizes)] and own[-1].ndim < 4
        ):  # as a mask does, which covers the cache too
            return own[-1]
        if (
            lengths == sizes[:1]
            and name.endswith(("type_ids", "attention_mask"))
            and name != "pixel_attention_mask"
        ):
            return np.pad(
                own[0], [(0, 0), (0, sum(sizes[1:]))], constant_values=name.endswith("mask")
            )
        if all(np.array_equal(one, pieces[0]) for one in pieces) and name not in _TOKENS:
            return pieces[0]
        raise CannotDescribe(f"its steps' {name} do not join into one")

    def rows_of_logits(self) -> list[int] | None:
        """The positions that it has logits for, if that is not all of them."""
        rows: list[int] = []
        end = 0
        for step in self.decoding_steps():
            end += step.tokens()
            logits = read_array(step.files["logits"]) if "logits" in step.files else None
            if logits is not None and logits.ndim == 3:
                rows += range(end - logits.shape[1], end)
        return rows if 0 < len(rows) < end else None

    def loose(self, name: str) -> Any:
        """A tensor of unknown shape. Its tokens are on the last axis that could be theirs."""
        pieces = self.pieces_of(name)
        sizes = [step.tokens() for step in self.steps if name in step.files]
        for axis in reversed(range(pieces[0].ndim - 1) if len(pieces) > 1 else ()):
            if [one.shape[axis] for one in pieces if one.ndim > axis] == sizes:
                shape = pieces[0].shape
                return joined(pieces, (*shape[:axis], sum(sizes), *shape[axis + 1 :]))
        return pieces[0]


def requests_in(dump: Path) -> list[Request]:
    numbered = {
        int(one.name[4:]): one for one in dump.iterdir() if re.fullmatch(r"step\d+", one.name)
    }
    chains: dict[int, list[Step]] = {}  # by its last step
    continued = set()
    for number, folder in sorted(numbered.items()):
        if number > 0 and number - 1 not in numbered:
            raise CannotDescribe(f"there is no step {number - 1}")
        step = Step(
            {file.stem: file for file in sorted(folder.glob("*.npy"))},
            read_json(folder / "call.json"),
        )
        earlier = step.call.get("continues")
        if earlier is not None and earlier not in chains:
            raise CannotDescribe(f"step {number} continues step {earlier}, which is not before it")
        before = [] if earlier is None else chains[earlier]
        if (cached := step.call.get("cached", 0)) != (fed := sum(one.tokens() for one in before)):
            raise CannotDescribe(f"step {number} has {cached} cached tokens, where {fed} were fed")
        chains[number] = [*before, step]
        continued.add(earlier)
    return [Request(steps) for number, steps in chains.items() if number not in continued]
