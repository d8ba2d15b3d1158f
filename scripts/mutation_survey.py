"""Plants random single changes in transformers' source, and scores what Lockstep says of them.

Usage: python -m scripts.mutation_survey FOLDER [--seed N] [--count N]

FOLDER keeps the models, graphs and dumps, so a second run only judges them again. It prints a
Markdown table, and writes a line for each mutation to FOLDER/results.jsonl.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from scripts.mutating.folder import Folder
from scripts.mutating.truth import Truth, falsehoods

Result = dict[str, Any]


def _planted(folder: Folder, seed: int | None, count: int | None) -> list[Result]:
    if not folder.plan.exists():
        from scripts.mutating.planting import plant  # which imports torch

        folder.remove_unfinished()
        seed = 1 if seed is None else seed
        planted = plant(folder, seed, count or 200)
        folder.plan.write_text(json.dumps({"seed": seed, "mutations": planted}, indent=1))
    plan = json.loads(folder.plan.read_text())
    mutations: list[Result] = plan["mutations"]
    if seed not in (None, plan["seed"]) or (count or 0) > len(mutations):
        raise SystemExit(f"{folder.path} holds {len(mutations)} mutations of seed {plan['seed']}")
    return mutations[:count]


def _judged(folder: Folder, mutation: Result) -> Result:
    verdict, seconds = folder.check(mutation["architecture"], folder.mutated(mutation["number"]))
    first = verdict.get("first") or {}
    diagnosis = first.get("diagnosis") or {}
    untrue = falsehoods(Truth(**mutation["truth"]), mutation["layer"], verdict["findings"])
    is_placed = first.get("layer") == mutation["layer"]
    return mutation | {
        "verdict": verdict["verdict"],
        "error": (verdict.get("error") or {}).get("message"),
        "found_layer": first.get("layer"),
        "site": first.get("site"),
        "cause": first.get("cause"),
        "summary": diagnosis.get("summary"),
        "parameter": diagnosis.get("parameter"),
        "candidates": first.get("candidates"),
        "placed": is_placed,
        "explained": "falsely" if untrue else "truly" if first.get("cause") else "not",
        "falsehoods": untrue,
        "seconds": seconds,
    }


def _row(name: str, results: list[Result]) -> str:
    explained = Counter(result["explained"] for result in results)
    dropped = sum((Counter(result["dropped_before"]) for result in results), Counter[str]())
    placed = sum(result["placed"] for result in results)
    scores = (placed, explained["truly"], explained["falsely"], explained["not"])
    cells = [name, len(results), *(f"{one} ({one / len(results):.1%})" for one in scores)]
    return f"| {' | '.join(map(str, [*cells, dropped['same'], dropped['raised']]))} |"


def _table(results: list[Result]) -> str:
    kinds = dict.fromkeys(result["kind"] for result in results)
    architectures = sorted({result["architecture"] for result in results})
    scopes = Counter(result["scope"] for result in results).most_common()
    return "\n".join(
        [
            f"In bf16, over {len(architectures)} architectures: {', '.join(architectures)}.",
            f"Scopes: {', '.join(f'{scope} {count}' for scope, count in scopes)}.\n",
            "| kind | mutations | placed | explained truly | falsely | unexplained "
            "| dropped: same logits | dropped: raised |",
            "| --- " * 8 + "|",
            *(_row(kind, [one for one in results if one["kind"] == kind]) for kind in kinds),
            _row("**all**", results),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, help="by default the folder's, or else 1")
    parser.add_argument("--count", type=int, help="by default the folder's, or else 200")
    arguments = parser.parse_args()
    folder = Folder(arguments.folder)
    mutations = _planted(folder, arguments.seed, arguments.count)
    runs = [(mutation["architecture"], mutation["sequences"]) for mutation in mutations]
    passing_seconds = {run: folder.require_pass(*run) for run in dict.fromkeys(runs)}
    results = [
        _judged(folder, mutation) | {"passing_seconds": passing_seconds[run]}
        for mutation, run in zip(mutations, runs, strict=True)
    ]
    folder.results.write_text("".join(f"{json.dumps(result)}\n" for result in results))
    print(_table(results))


if __name__ == "__main__":
    main()
