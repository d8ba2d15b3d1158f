"""Usage: FOLDER JOINED trusted|untrusted FILES OUTPUT.

The lockstep program runs this. It holds the pixels or features in the dump JOINED to what the
model's own processor makes of the "images" and "audio" that the JSON file FILES lists. OUTPUT gets
a comparison for each.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lockstep.describing.command import answer, start_transformers
from lockstep.describing.views import CannotDescribe

# What an engine may be doing, in words, and a function that gives the values for it.
Variant = tuple[str, Callable[[], Any]]


class Medium(Protocol):
    """Some files, as the model's processor takes them."""

    unit: str
    limit: float  # of the RMS error, in that unit

    def allowed(self) -> Iterator[Variant]:
        """The processor's own result, and then those under options that its caller may choose."""

    def faults(self, due: Any, actual: Any) -> Iterator[Variant]: ...

    def errors(self, due: Any, actual: Any) -> Any:
        """In its unit."""


def _ratio(medium: Medium, due: Any, actual: Any) -> float:
    """Of the worst image, tile or clip, so that many right ones do not hide it."""
    if [size for size in due.shape if size > 1] != [size for size in actual.shape if size > 1]:
        return np.inf
    errors = medium.errors(due, actual.reshape(due.shape))
    parts = errors.reshape(-1, np.prod(due.shape[-3 if due.ndim > 3 else -2 :]))
    return float(np.nan_to_num(np.sqrt(np.square(parts).mean(1)).max() / medium.limit, nan=1e30))


def compare(medium: Medium, actual: Any) -> dict[str, Any]:
    actual = actual.astype(np.float32)
    allowed = ((words, make()) for words, make in medium.allowed())
    option, due = usual = next(allowed)
    if due.size != actual.size:
        option, due = next((one for one in allowed if one[1].size == actual.size), usual)
    ratio = _ratio(medium, due, actual)
    evidence = (
        f"they are off by {ratio * medium.limit:.3g} {medium.unit}, and {medium.limit:g} is allowed"
    )
    if np.isinf(ratio):
        evidence = f"their shape is {list(actual.shape)}, and the processor gives {list(due.shape)}"
    found = {"ratio": min(ratio, 1e300), "option": option, "evidence": evidence, "fault": ""}
    least = min(1, ratio / 2)
    for words, make in medium.faults(due, actual) if ratio > 1 else ():
        # A processor may refuse an option, or an image of another form.
        with suppress(TypeError, ValueError):
            # Of those that fit, a later one must be clearly better.
            if (left := _ratio(medium, make(), actual)) < least:
                least = left / 2 - 0.1
                found["fault"] = words
                found["evidence"] = f"{evidence}; with that fault, by {left * medium.limit:.2g}"
    return found


def _comparisons(
    folder: Path, joined: Path, trusted: bool, files: dict[str, list[str]]
) -> Iterator[dict[str, Any]]:
    from lockstep.calls.audio import Clips
    from lockstep.calls.images import Images

    for option, make, sites in (
        ("image", Images, ["all_pixel_values", "pixel_values"]),
        ("audio", Clips, ["input_values", "input_features"]),
    ):
        if not (paths := files[option]):
            continue
        site = next((one for one in sites if any(joined.glob(f"step0/{one}.*npy"))), None)
        if site is None:
            raise CannotDescribe(f"it has no {sites[-1]} that --{option} could be the source of")
        arrays: list[Any] = []
        for file in sorted(joined.glob(f"step0/{site}.*npy"), key=lambda one: (len(one.name), one)):
            if not any(np.array_equal(np.load(file), one) for one in arrays):
                arrays.append(np.load(file))
        if len(arrays) not in (1, len(paths)):
            raise CannotDescribe(
                f"its calls have {len(arrays)} different {site}; give one --{option} for each"
            )
        for actual, own in zip(
            arrays, [paths] if len(arrays) == 1 else [[one] for one in paths], strict=True
        ):
            yield {"site": site.removeprefix("all_")} | compare(make(folder, own, trusted), actual)


def main() -> None:
    folder, joined, trust, files, output = sys.argv[1:]

    def work() -> Any:
        start_transformers()
        listed = json.loads(Path(files).read_bytes())
        return {
            "comparisons": [*_comparisons(Path(folder), Path(joined), trust == "trusted", listed)]
        }

    answer(output, work)
