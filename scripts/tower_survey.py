"""Judges a tiny model of each encoder, encoder-decoder and multimodal architecture that
transformers has, and prints a Markdown table.

Usage: python -m scripts.tower_survey FOLDER [KIND ...]

FOLDER keeps the results, so that a survey can go on where it stopped.
"""

import argparse
import json
import os
import resource
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

import lockstep
from lockstep.calls.command import join_and_describe
from lockstep.formulas.graph import GRAPH_FILE
from lockstep.recorders.transformers_calls import is_a_causal_decoder
from scripts import tiny_towers
from scripts.surveying import Result, result_of

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
MOST_BYTES = 8 << 30


def judged(model: Any, run: Any, folder: Path) -> Result:
    """As `lockstep check` does, but without importing transformers again for each model."""
    dump, joined = folder.with_name("dump"), folder.with_name("joined")
    try:
        with torch.no_grad(), lockstep.record(model, dump):
            run()
        (folder / GRAPH_FILE).write_text(json.dumps(join_and_describe(folder, dump, joined, False)))
        return lockstep.check(joined, folder)
    finally:
        (folder / GRAPH_FILE).unlink(missing_ok=True)
        for one in (dump, joined):
            shutil.rmtree(one, ignore_errors=True)


def _middle_product(model: Any, run: Any) -> str:
    called: list[str] = []
    hooks = [
        module.register_forward_hook(lambda *_, path=path: called.append(path))
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)
    ]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    paths = list(dict.fromkeys(called))
    return paths[len(paths) // 2]


def _survey(kind: str, home: Path, result: Result) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    result["stage"] = "build"
    folder = tiny_towers.save(kind, home / "model")
    models = {name: tiny_towers.load(folder, dtype) for name, dtype in DTYPES.items()}
    inputs = tiny_towers.inputs_for(models["f32"])
    if is_a_causal_decoder(models["f32"]) and inputs.keys() <= {"input_ids", "attention_mask"}:
        raise ValueError("it is judged token by token")
    runs = {name: tiny_towers.runner_of(model) for name, model in models.items()}
    path, _ = (_middle_product(models[name], runs[name]) for name in DTYPES)
    result["stage"] = "judge"
    for name, model in models.items():
        verdict = judged(model, runs[name], folder)
        result[name] = max(site["ratio"] or 0 for site in verdict["sites"])
        if first := verdict["first"]:
            result["diverges"] = f"`{first['module'] or first['site']}` in {name}"
            result["ratio"] = first["ratio"]
            return
    models["f32"].get_submodule(path).register_forward_hook(lambda _, __, y: y * 1.02)
    first = judged(models["f32"], runs["f32"], folder)["first"]
    result["fault"] = (
        "unseen" if not first else "placed" if first["module"] == path else "elsewhere"
    )


def _table(results: dict[str, Result]) -> str:
    built = {kind: result for kind, result in results.items() if result["stage"] != "build"}
    passed = {kind: one for kind, one in built.items() if not one.keys() & {"error", "diverges"}}
    ends = [one["fault"] for one in passed.values()]
    worst = [max(one[name] for one in passed.values()) for name in DTYPES]
    lines = [
        f"With transformers {transformers.__version__}, {len(built)} of {len(results)} could be "
        f"built and run, and {len(passed)} of those pass. The worst ratio is {worst[0]:.2f} in f32 "
        f"and {worst[1]:.2f} in bf16. The fault is placed in its module in {ends.count('placed')}, "
        f"elsewhere in {ends.count('elsewhere')}, and unseen in {ends.count('unseen')}.\n",
        ", ".join(passed) + "\n",
        "| model_type | why it does not pass |\n| --- | --- |",
    ]
    for kind, one in built.items():
        if kind not in passed:
            why = (
                f"diverges at {one['diverges']}"
                if "diverges" in one
                else f"refused: {one['error']}"
            )
            lines.append(f"| {kind} | {why} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", default=tiny_towers.kinds())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["USE_HUB_KERNELS"] = "0"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    print(
        _table(
            {kind: result_of(_survey, kind, arguments.folder / kind) for kind in arguments.kinds}
        )
    )


if __name__ == "__main__":
    main()
