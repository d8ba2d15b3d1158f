"""Usage: FOLDER DUMP JOINED trusted|untrusted QUANTISED OUTPUT.

The lockstep program runs this. It writes the dump JOINED, and its graph to OUTPUT. On failure that
holds one line that says why, and the exit status is 2.
"""

import json
import sys
from pathlib import Path
from typing import Any

from lockstep.describing.command import answer, start_transformers


def _altered_in(dump: Path, meta: dict[str, Any]) -> list[str]:
    """Since its recorder sealed it. A site may be deleted, and the model may have moved."""
    from lockstep.calls.requests import read_json

    seal = read_json(dump / "seal.json")
    if not seal:
        return ["seal.json"] * bool(meta.get("sealed"))
    from lockstep.dump import checksums_in

    keys = [key for key, one in seal["meta"].items() if key != "model" and meta.get(key) != one]
    files = [name for name, one in checksums_in(dump).items() if seal["files"].get(name) != one]
    return [*(f"'{key}' in meta.json" for key in keys), *files]


def _put(file: Path, values: Any) -> None:
    """Most tensors are in one step only, and need no copy."""
    import numpy as np

    source = getattr(values, "filename", None)
    if source and np.load(source, mmap_mode="r").size == values.size:
        file.symlink_to(Path(source).resolve())
    else:
        np.save(file, values)


def join_and_describe(
    folder: Path, dump: Path, target: Path, trusted: bool, quantised: Any = None
) -> dict[str, Any]:
    from lockstep.calls.graph import describe_requests
    from lockstep.calls.requests import read_json, requests_in

    meta = read_json(dump / "meta.json")
    graph, of_sites, others = describe_requests(
        folder, requests_in(dump), meta.get("class"), trusted, quantised
    )
    (target / "step0").mkdir(parents=True)
    for name, values in (others | of_sites).items():
        _put(target / "step0" / f"{name}.npy", values)
    order = {name: index for index, name in enumerate(meta.get("tensors", ()))}
    own = meta | {"sealed": False, "altered": "\n".join(_altered_in(dump, meta)), "sites": ""}
    own["tensors"] = sorted(
        others,
        key=lambda name: (
            name.partition(".request")[2].zfill(9),
            order.get(name.partition(".request")[0], 0),
        ),
    )
    (target / "meta.json").write_text(json.dumps(own), encoding="utf-8")
    return graph


def main() -> None:
    folder, dump, target, trust, quantised, output = sys.argv[1:]

    def work() -> Any:
        start_transformers()
        listed = json.loads(Path(quantised).read_bytes())
        return join_and_describe(Path(folder), Path(dump), Path(target), trust == "trusted", listed)

    answer(output, work)
