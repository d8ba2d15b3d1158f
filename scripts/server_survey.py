"""Judges vLLM on a tiny model of each architecture that it starts, and prints a Markdown table.

Usage: scripts/server-python vllm -m scripts.server_survey FOLDER [KIND ...]

FOLDER keeps the models, logs and results, so that a survey can go on where it stopped.
"""

import argparse
import json
import os
import shutil
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import lockstep
from lockstep.module_sites import layers_of
from scripts import tiny_models
from scripts.surveying import Result, result_of

LONG_PROMPT, REPLY = 1210, 8
FAULTY_LAYER, FACTOR = 2, 1.15


def _generate(llm: Any, *lengths: int) -> None:
    """The prompts start alike, so that a later one may find its start in the cache."""
    from vllm import SamplingParams

    ids = torch.randint(3, 256, (max(lengths),), generator=torch.Generator().manual_seed(0))
    prompts = [{"prompt_token_ids": ids[:length].tolist()} for length in lengths]
    llm.generate(prompts, SamplingParams(max_tokens=REPLY, ignore_eos=True, seed=0), use_tqdm=False)


def _distance_from_transformers(folder: Path, dump: Path) -> float:
    """Of the logits that the longest prompt's first id was chosen from, over their length. It tells
    a real difference from a false alarm."""
    replies = json.loads((dump / "meta.json").read_text())["generations"]
    reply = max(replies, key=lambda one: len(one["prompt"]))
    step, row = reply["rows"][0]
    rows, logits = (np.load(dump / f"step{step}/{name}.npy") for name in ("logits.rows", "logits"))
    with torch.no_grad():
        due = tiny_models.load(folder, "f32")(torch.tensor([reply["prompt"]])).logits[0, -1].numpy()
    return float(np.linalg.norm(logits[rows == row][0, : len(due)] - due) / np.linalg.norm(due))


def _spoil(model: Any) -> None:
    """Scales the layer's largest matrix, or stack of them."""
    weights = layers_of(model)[1][FAULTY_LAYER].parameters()
    max(weights, key=torch.numel).data.mul_(FACTOR)


def _survey(kind: str, home: Path, result: Result) -> None:
    import vllm

    with (home / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    result["stage"] = "build"
    folder = tiny_models.save(kind, home / "model", **tiny_models.longer(kind, 2048))
    result["stage"] = "start"
    llm = vllm.LLM(
        str(folder),
        dtype="bfloat16",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=2048,
        max_num_batched_tokens=512,
        max_num_seqs=4,
        distributed_executor_backend="uni",
    )
    _generate(llm, 140)
    result["stage"] = "judge"
    kinds = llm.apply_model(lambda model: type(model).__mro__)[0]
    of_transformers = any("models.transformers" in one.__module__ for one in kinds)
    result["code"] = "transformers'" if of_transformers else "its own"
    with lockstep.record(llm, home / "clean"):
        _generate(llm, LONG_PROMPT, 20)
    llm.apply_model(_spoil)
    llm.reset_prefix_cache()
    with lockstep.record(llm, home / "faulty"):
        _generate(llm, 20)

    verdict = lockstep.check(home / "clean")
    result["ratio"] = max(site["ratio"] or 0 for site in verdict["sites"])
    result["sees"] = verdict["coverage"].get("sees")
    result["distance"] = _distance_from_transformers(folder, home / "clean")
    if first := verdict["first"]:
        result["diverges"] = f"`{first['site']}` of layer {first['layer']}"
        return
    first = lockstep.check(home / "faulty")["first"]
    result["fault"] = (
        "unseen" if not first else "placed" if first["layer"] == FAULTY_LAYER else "elsewhere"
    )
    if result["fault"] == "placed":
        for dump in ("clean", "faulty"):
            shutil.rmtree(home / dump)


def _row(kind: str, result: Result) -> str:
    if "error" in result:
        outcome = f"no verdict: {result['error']} | "
    elif "diverges" in result:
        outcome = f"diverges at {result['diverges']}; logits off by {result['distance']:.2g} | "
    else:
        outcome = f"{result['ratio']:.2f} | {result['fault']}"
    return f"| {kind} | {result.get('code', '')} | {outcome} |"


def _table(results: dict[str, Result]) -> str:
    started = {kind: result for kind, result in results.items() if result["stage"] == "judge"}
    faults = Counter(result["fault"] for result in started.values() if "fault" in result)
    return "\n".join(
        [
            f"Of {len(results)} architectures, {len(started)} start and {faults.total()} pass. "
            f"Faults: {dict(faults)}.\n",
            "| model_type | code | worst ratio | fault |",
            "| --- | --- | --- | --- |",
            *(_row(kind, result) for kind, result in started.items()),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ |= {"USE_HUB_KERNELS": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    # Imported once here, and not in each process.
    from vllm import LLM, ModelRegistry, plugins  # noqa: F401

    plugins.load_general_plugins()
    import vllm.v1.worker.cpu_worker  # noqa: F401

    classes = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    listed = ModelRegistry.get_supported_archs()
    kinds = arguments.kinds or [kind for kind in sorted(classes) if classes[kind] in listed]
    print(_table({kind: result_of(_survey, kind, arguments.folder / kind) for kind in kinds}))


if __name__ == "__main__":
    main()
