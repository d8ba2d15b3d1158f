"""Judges a tiny model of each architecture that transformers has, and prints a Markdown table.

Usage: python -m scripts.architecture_survey FOLDER [KIND ...]

FOLDER keeps the models, dumps and results, so that a survey can go on where it stopped.
"""

import argparse
import json
import os
import resource
import shutil
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import lockstep
from lockstep.describing.model import describe
from scripts import tiny_faults, tiny_models
from scripts.surveying import Result, result_of

PRECISIONS = ("f32", "bf16")
FAULTS = {"weights": tiny_faults.wrong_weights, "settings": tiny_faults.wrong_settings}
TRIES = 2  # of each kind of fault, in each architecture
# Some configurations do not shrink, and must not take the machine with them.
MOST_BYTES = 8 << 30


def _judged(model: Any, home: Path, name: str) -> Result:
    dump = tiny_models.record_cached(model, home / name)
    return lockstep.check(dump, home / "model", "--graph", str(home / "graph.json"))


def _disagreement_with_itself(model: Any, dump: Path) -> float:
    """Between the dump's logits and those of one longer pass without a cache, over the largest."""
    steps = sorted(dump.glob("step*"), key=lambda step: int(step.name.removeprefix("step")))
    cached = np.concatenate([np.load(step / "logits.npy") for step in steps])
    with torch.no_grad():
        logits = model(torch.tensor([tiny_models.TOKENS * 2]), use_cache=False).logits
    whole = logits[0, : len(cached)].float().numpy()
    return float(np.abs(cached - whole).max() / np.abs(whole).max())


def _survey(kind: str, home: Path, result: Result) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    result["stage"] = "build"
    folder = tiny_models.save(kind, home / "model")
    for precision in PRECISIONS:
        tiny_models.record_cached(tiny_models.load(folder, precision), home / "trial")
        shutil.rmtree(home / "trial")
    result["stage"] = "describe"
    # As `lockstep describe` does, but without importing transformers again for each model.
    (home / "graph.json").write_text(json.dumps(describe(folder, 64, False, False)))
    result["stage"] = "judge"
    for precision in PRECISIONS:
        model = tiny_models.load(folder, precision)
        verdict = _judged(model, home, precision)
        result[precision] = max(site["ratio"] or 0 for site in verdict["sites"])
        if verdict["first"]:
            result["diverges"] = f"`{verdict['first']['site']}` in {precision}"
            result["itself"] = _disagreement_with_itself(model, home / precision)
            return
        for name, faults_in in FAULTS.items():
            tries = result[f"{name} {precision}"] = []
            for fault in islice(tiny_faults.that_matter(model, faults_in(model), kind), TRIES):
                with fault.planted():
                    first = _judged(model, home, "fault")["first"]
                shutil.rmtree(home / "fault")
                is_placed = first and first["layer"] == fault.layer
                tries.append(
                    [fault.name, "placed" if is_placed else "elsewhere" if first else "unseen"]
                )


def _counted(results: list[Result], name: str, precision: str) -> Counter[str]:
    return Counter(end for result in results for _, end in result[f"{name} {precision}"])


def _placed(results: list[Result], precision: str) -> str:
    ends = sum((_counted(results, name, precision) for name in FAULTS), Counter[str]())
    return f"{ends['placed']} of {ends.total()}"


def _total(results: list[Result], name: str, precision: str) -> str:
    ends = _counted(results, name, precision)
    counts = [ends.total(), ends["placed"], ends["elsewhere"], ends["unseen"]]
    return f"| wrong {name}, {precision} | {' | '.join(map(str, counts))} |"


def _row(kind: str, result: Result) -> str:
    if "error" in result:
        cells = [f"refused: {result['error']}", "", "", ""]
    elif "diverges" in result:
        own = f"its logits differ from its own uncached ones by {result['itself']:.2g}"
        cells = [f"diverges at {result['diverges']}; {own}", "", "", ""]
    else:
        cells = [f"{result[precision]:.2f}" for precision in PRECISIONS]
        cells += [_placed([result], precision) for precision in PRECISIONS]
    return f"| {' | '.join([kind, *cells])} |"


def _table(results: dict[str, Result]) -> str:
    built = {kind: result for kind, result in results.items() if result["stage"] != "build"}
    passed = [result for result in built.values() if not result.keys() & {"error", "diverges"}]
    return "\n".join(
        [
            f"With transformers {transformers.__version__}, {len(built)} of {len(results)} could "
            f"be built and run, and {len(passed)} of those pass.\n",
            "| fault | tries | in the right layer | in another | not seen |",
            "| --- | --- | --- | --- | --- |",
            *(_total(passed, name, precision) for name in FAULTS for precision in PRECISIONS),
            "\n| model_type | f32 | bf16 | faults placed in f32 | in bf16 |",
            "| --- | --- | --- | --- | --- |",
            *(_row(kind, result) for kind, result in built.items()),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", default=tiny_models.kinds())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["USE_HUB_KERNELS"] = "0"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    folder, kinds = arguments.folder, arguments.kinds
    print(_table({kind: result_of(_survey, kind, folder / kind) for kind in kinds}))


if __name__ == "__main__":
    main()
