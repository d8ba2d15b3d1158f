"""Judges an engine on a tiny model of each architecture, and prints what came of each as Markdown.

Usage: python -m scripts.engine_survey mlx-lm FOLDER, with the folder of architecture_survey.py
       python -m scripts.engine_survey llama.cpp FOLDER [OPTION ...], with one of GGUF files

The options go to lockstep-llama, which must be on PATH.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lockstep

NOT_RUN = "not run by the engine"


def _outcome(verdict: dict[str, Any]) -> str:
    if first := verdict["first"]:
        return f"diverges in layer {first['layer']}, at `{first['site']}`"
    return "passes" if not verdict["coverage"]["unjudged"] else "passes, with unjudged sites"


def _distance_from_transformers(folder: Path, dump: Path) -> float:
    """Of the logits, over the largest: a second opinion in which Lockstep has no part."""
    import torch

    from scripts import tiny_models

    steps = range(len(tiny_models.STEPS))
    own = np.concatenate([np.load(dump / f"step{step}" / "logits.npy") for step in steps])
    with torch.no_grad():
        model = tiny_models.load(folder, "f32")
        right = model(torch.tensor([tiny_models.TOKENS]), use_cache=False).logits[0].numpy()
    return float(np.abs(own - right).max() / np.abs(right).max())


def _under_mlx(home: Path, scratch: Path) -> str:
    from scripts import tiny_mlx

    folder = home / "model"
    for precision in ("f32", "bf16"):
        try:
            dump = tiny_mlx.record_cached(tiny_mlx.load(folder, precision), scratch / precision)
        except (Exception, SystemExit) as error:
            print(home.name, precision, repr(error)[:200], file=sys.stderr)
            return NOT_RUN if precision == "f32" else "passes, and runs only in f32"
        outcome = _outcome(lockstep.check(dump, folder, "--graph", str(home / "graph.json")))
        if outcome != "passes":
            distance = _distance_from_transformers(folder, dump)
            return f"{outcome}, in {precision}; logits {distance:.1g} from transformers'"
    return "passes"


def _under_llama_cpp(options: list[str], model: Path, scratch: Path) -> str:
    job = ["--tokens", ",".join(map(str, range(3, 121, 3))), "--steps", "33,4,1"]
    command = ["lockstep-llama", f"--model={model}", f"--output={scratch}", "--observe=auto"]
    if subprocess.run([*command, *job, *options], check=False).returncode != 0:
        return NOT_RUN
    return _outcome(lockstep.check(scratch, None, "--spec", "engine"))


def _table(models: list[Path], judge: Callable[[Path, Path], str]) -> str:
    names = defaultdict(list)
    for model in sorted(models):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome = judge(model, Path(scratch))
            except lockstep.CouldNotJudge as error:
                outcome = "not judged: " + str(error).rpartition(": ")[2].partition(", and so")[0]
        print(model.name, outcome, file=sys.stderr)
        names[outcome].append(model.name.removesuffix(".gguf"))
    names.pop(NOT_RUN, None)
    rows = sorted(names.items(), key=lambda row: -len(row[1]))
    lines = [f"| {outcome} | {len(kinds)} | {', '.join(kinds)} |" for outcome, kinds in rows]
    return "\n".join(["| outcome | count | models |", "| --- | --- | --- |", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["mlx-lm", "llama.cpp"])
    parser.add_argument("folder", type=Path)
    arguments, options = parser.parse_known_args()
    warnings.simplefilter("ignore", lockstep.TakenOnTrust)
    if arguments.engine == "mlx-lm":
        print(_table([file.parent for file in arguments.folder.glob("*/graph.json")], _under_mlx))
    else:
        print(_table(list(arguments.folder.glob("*.gguf")), partial(_under_llama_cpp, options)))


if __name__ == "__main__":
    main()
