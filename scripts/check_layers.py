"""Fails if an include points back up, or if a room uses a word that belongs to another.

Usage: check_layers.py [ROOT]. docs/development.md describes the rooms.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each room, and those just below it. It may also include whatever those may.
BELOW: dict[str, list[str]] = {
    "base": [],
    "model": ["base"],
    "engine": ["model"],
    "engine/avx": ["engine"],
    "cuda": ["engine"],
    "reports": [],
    "reference/tensor": ["model"],
    "reference/codecs": ["reference/tensor"],
    "reference/programs": ["reference/codecs"],
    "reference/ops": ["reference/programs"],
    "reference/graph": ["reference/ops"],
    "reference/formats": ["reference/graph"],
    "reference/families": ["reference/formats"],
    "reference/import": ["reference/formats"],
    "harness/capture": [],
    "harness/products": ["reference/ops"],
    "harness/cublas": ["harness/products", "cuda"],
    "harness/trace": ["reference/codecs"],
    "harness/models": ["harness/trace", "reference/families", "reference/import", "reports"],
    "harness/conversion": ["harness/models"],
    "harness/matching": ["harness/trace", "reference/graph"],
    "harness/numerics": ["harness/products", "reference/graph"],
    "harness/findings": ["harness/numerics", "harness/trace", "reports"],
    "harness/replay": ["harness/findings"],
    "harness/causes": ["harness/replay"],
    "harness/language": ["harness/causes"],
    "harness/compare": ["harness/language"],
    "harness/replies": ["harness/causes"],
    "harness/judge": ["harness/compare", "harness/replies"],
    "harness/testing": ["harness/judge"],
    "harness/inject": ["harness/causes", "reference/families", "engine"],
    "harness/synth": ["harness/trace", "reference/ops", "engine"],
    "harness/run": [
        "harness/inject",
        "harness/models",
        "harness/matching",
        "harness/cublas",
        "engine/avx",
    ],
    "harness/servers": ["harness/conversion", "harness/causes"],
    "harness/options": ["harness/run", "harness/judge", "harness/servers"],
    "harness/commands": ["harness/options"],
    "harness/cli": ["harness/commands", "harness/conversion", "harness/synth"],
}

MEASURING = ["harness/numerics", "harness/findings", "harness/replay", "harness/compare"]
JUDGING = [*MEASURING, "harness/causes", "harness/language", "harness/replies", "harness/judge"]

# What is banned, where, and what to do instead.
BANS = [
    (r"\bSiteKind\b", [*MEASURING, "harness/trace"], "use the site's name, or ask its node"),
    (
        r"\b(Model|ModelConfig|Tokenizer)\b",
        [*JUDGING, "reference/graph", "reference/ops"],
        "take a graph",
    ),
    (r'\b(fault|cause)(\.|->)name [!=]= "', list(BELOW), "give the fault's row a trait"),
    (
        r"\b(holds_alternative|get_if)<reference::",
        [room for room in BELOW if room != "reference/ops"],
        "ask a question in reference/ops/op.hpp",
    ),
]


def room_of(path: str) -> str | None:
    return max((room for room in BELOW if path.startswith(room + "/")), key=len, default=None)


def within_reach(room: str) -> set[str]:
    return {room}.union(*map(within_reach, BELOW[room]))


def problems_in(path: str, text: str) -> Iterator[str]:
    room = room_of(path)
    if room is None:
        yield f"{path}: its folder is not among the rooms of scripts/check_layers.py"
        return
    for number, line in enumerate(text.splitlines(), 1):
        included = re.match(r'#include "(.*)"', line)
        other = room_of(included[1]) if included else None
        if other and other not in within_reach(room):
            yield f"{path}:{number}: {room} may not include {other}"
        for pattern, rooms, advice in BANS:
            if room in rooms and (found := re.search(pattern, line)):
                yield f"{path}:{number}: {room} may not use {found[0]}; {advice}"


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    problems = [
        problem
        for top in sorted({room.split("/")[0] for room in BELOW})
        for file in sorted((root / top).rglob("*"))
        if file.suffix in {".cpp", ".cu", ".cuh", ".h", ".hpp"}
        for problem in problems_in(file.relative_to(root).as_posix(), file.read_text())
    ]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
