"""Judges correct runs of trained models, in which every divergence is a false alarm.

Usage: python -m scripts.clean_survey FOLDER [--only PATTERN]

FOLDER holds NAME-f16.gguf for each model, from llama.cpp's converter. It also keeps the dumps, so a
second run only judges them again. lockstep-llama and llama-quantize must be on PATH. It prints a
Markdown table, and writes a line for each run to FOLDER/results.jsonl.
"""

import argparse
import json
import re
import shutil
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import torch  # which must come before MLX
import transformers

import lockstep

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TEXTS = {
    "prose": "The river rose all through the night, and by morning the lower meadows were gone. "
    "Nobody in the village could remember a wetter spring, though the oldest of them tried. They "
    "stood on the bridge and watched a gate, a barrel and most of a haystack go by.",
    "code": "def merge(left, right):\n    out = []\n    while left and right:\n"
    "        out.append((left if left[0] <= right[0] else right).pop(0))\n"
    "    return out + left + right\n",
    "digits": "3.14159265358979, 1000000000000, 2024-02-29, 0 0 0 0 0 0 0 0, 17 * 23 = 391, 65536",
    "chat": "Why is the sky blue?",
    "short": "The capital of France is",
}
NEW_TOKENS = 4
SITES = {
    "every site": (),
    "layer outputs": ("--sites", "layer_out,logits"),
    "logits alone": ("--sites", "logits"),
}


@dataclass(frozen=True)
class Run:
    model: str
    engine: str
    variant: str
    text: str

    def __str__(self) -> str:
        return "_".join(asdict(self).values())


def folder_of(model: str) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.txt"]
    return Path(snapshot_download(MODELS[model], allow_patterns=patterns, ignore_patterns="*/*"))


def ids_of(folder: Path, text: str) -> list[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words = TEXTS[text]
    if text == "chat" and tokenizer.chat_template:
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": words}]
        words = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    elif text == "chat":
        words = f"User: {words}\nAssistant:"
    return list(tokenizer(words).input_ids)


@lru_cache(1)
def _in_transformers(folder: Path, variant: str) -> Any:
    dtype, attention = variant.split("-")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), attn_implementation=attention
    )


def under_transformers(folder: Path, variant: str, ids: list[int], dump: Path) -> None:
    model = _in_transformers(folder, variant)
    with lockstep.record(model, dump):
        model.generate(
            torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False, logits_to_keep=0
        )


@lru_cache(1)
def _in_mlx(folder: Path, variant: str) -> Any:
    import mlx.core as mx
    import mlx_lm

    model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(getattr(mx, variant))
    return model, tokenizer


def under_mlx(folder: Path, variant: str, ids: list[int], dump: Path) -> None:
    import mlx_lm

    model, tokenizer = _in_mlx(folder, variant)
    with lockstep.record(model, dump, source=folder):
        mlx_lm.generate(model, tokenizer, ids, max_tokens=NEW_TOKENS - 1)


def under_llama_cpp(f16: Path, variant: str, ids: list[int], dump: Path) -> None:
    file = f16.with_stem(f16.stem.removesuffix("f16") + variant.lower())
    if not file.exists():
        subprocess.run(["llama-quantize", f16, file, variant], check=True, capture_output=True)
    job = ["--tokens", ",".join(map(str, ids)), "--steps", f"{max(len(ids) - NEW_TOKENS, 2)},1"]
    subprocess.run(["lockstep-llama", "--model", file, *job, "--output", dump], check=True)


Recorder = Callable[[Path, str, list[int], Path], None]
# The first variant of each engine is the only one that the largest model runs.
ENGINES: dict[str, tuple[Recorder, tuple[str, ...]]] = {
    "transformers": (under_transformers, ("bfloat16-sdpa", "float16-eager", "float32-sdpa")),
    "mlx-lm": (under_mlx, ("float32", "bfloat16")),  # on a CPU its experts need float32
    "llama.cpp": (under_llama_cpp, ("F16", "Q4_K_M")),
}


def runs() -> Iterator[Run]:
    for model, (engine, (_, variants)) in product(MODELS, ENGINES.items()):
        for variant, text in product(variants[:1] if model == "granite" else variants, TEXTS):
            yield Run(model, engine, variant, text)


def recorded(run: Run, home: Path) -> Path:
    dump = home / "dumps" / str(run)
    if not dump.exists() or (dump / "UNFINISHED").exists():
        shutil.rmtree(dump, ignore_errors=True)
        folder = folder_of(run.model)
        source = home / f"{run.model}-f16.gguf" if run.engine == "llama.cpp" else folder
        ENGINES[run.engine][0](source, run.variant, ids_of(folder, run.text), dump)
    return dump


def judged(dump: Path, sites: str) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        verdict = lockstep.check(dump, None, *SITES[sites])
    except lockstep.CouldNotJudge as error:
        return {"verdict": "error", "error": str(error)}
    return {
        "verdict": verdict["verdict"],
        "first": verdict["first"],
        "ratio": max(site["ratio"] or 0 for site in verdict["sites"]),
        "sees": verdict["coverage"].get("sees"),
        "trusted": verdict["coverage"].get("trusted"),
        "seconds": round(time.perf_counter() - start, 1),
    }


def _row(engine: str, sites: str, results: list[dict[str, Any]]) -> str:
    own = [one for one in results if (one["engine"], one["sites"]) == (engine, sites)]
    passed = [one for one in own if one["verdict"] == "pass"]
    sees = sorted(one["sees"] for one in passed)
    cells = [engine, sites, len(own), sum(one["verdict"] == "diverged" for one in own)]
    cells += [sum(one["verdict"] == "error" for one in own)]
    cells += [f"{max((one['ratio'] for one in passed), default=0):.2f}"]
    cells += [f"{sees[0]:.1g} to {sees[-1]:.1g}" if sees else ""]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern, such as 'gpt2_mlx.*logits'")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results = []
    with (arguments.folder / "results.jsonl").open("w") as log:
        for run, sites in product(runs(), SITES):
            if re.search(arguments.only, f"{run} {sites}"):
                outcome = judged(recorded(run, arguments.folder), sites)
                results.append(asdict(run) | {"sites": sites} | outcome)
                print(json.dumps(results[-1]), file=log, flush=True)
    print("| engine | judged | runs | false alarms | refused | worst ratio | `sees` |")
    print("| --- " * 7 + "|")
    print("\n".join(_row(engine, sites, results) for engine, sites in product(ENGINES, SITES)))


if __name__ == "__main__":
    main()
