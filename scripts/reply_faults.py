"""Finds how many tokens of a reply it takes to detect each listed fault, and to name it.

Usage: python -m scripts.reply_faults FOLDER [--only PATTERN]

The avx backend runs SmolLM2-135M in bf16 along one text, with each fault planted in every layer,
and its 20 likeliest tokens are judged as a saved reply. FOLDER keeps the results, and must hold
smollm2-q4_0.gguf for the faults of quantised weights. It needs LOCKSTEP_SMOLLM2, and prints a
Markdown table.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from scripts.fault_matrix import ONLY_IN_GGUF, PLANS, PROGRAM

TEXT = """The lighthouse stood on a rock two miles from the shore, and for most of the winter no
boat could land there. Its three keepers divided the night between them. One trimmed the lamp and
wound the clockwork that turned the lens, one slept, and the third wrote down the wind, the state of
the sea and the name of every ship that passed. In calm weather they fished from the steps or
painted the railings. When a storm came they shut the iron door, climbed to the kitchen and listened
to the waves break over the roof. Supplies arrived once a month: flour, salt pork, oil, letters and
a bundle of old newspapers, which they read in strict order so that the news would last. The
youngest of them, who had been a clerk in the city, taught himself to play the flute, and the others
bore it as well as they could. In the spring of 1911 an engineer came out to measure the tower for a
new kind of burner. He stayed for nine days longer than he had planned, because the wind would not
drop, and when he got home he wrote a report which said that no man should be asked to live in such
a place. The board thanked him, filed the report, and raised the wages by two shillings a week. It
was another sixty years before the light was made automatic and the last keeper locked the door."""
PROMPT = 8
LENGTHS = (4, 16, 64, 256)
# Beside the planted faults' usual values, some others.
OTHERS = ("rope-theta=10000", "rope-theta=90000", "attn-scale=0.1325", "norm-eps=1e-6")


def _lockstep(*words: object) -> str:
    command = [PROGRAM, *map(str, words), "--threads", "1"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def reply_with(fault: str, model: Path, home: Path, *job: object) -> dict[str, Any] | None:
    """None if the model cannot have the fault, or if it changes no bit."""
    trace = home / "trace.h5"
    recording = ["--steps", f"{PROMPT},1", "--sites", "logits", "-o", trace]
    _lockstep("trace", model, *job, *recording, "--backend", "avx", "--inject", fault)
    if not trace.exists():
        return None
    with h5py.File(trace) as file:
        ids, logits = file["tokens"][:].tolist(), file["logits"][PROMPT - 1 : -1].astype(float)
    with np.errstate(invalid="ignore"):
        logits -= logits.max(1, keepdims=True)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return {
        "prompt_ids": ids[:PROMPT],
        "output_ids": ids[PROMPT:],
        "logprobs": [row[chosen] for row, chosen in zip(logprobs, ids[PROMPT:], strict=True)],
        "top_logprobs": [{str(i): row[i] for i in np.argsort(-row)[:20]} for row in logprobs],
    }


def tokens_needed(fault: str, model: Path) -> dict[str, Any]:
    result: dict[str, Any] = {"detected": None, "named": None, "misnamed": []}
    with tempfile.TemporaryDirectory() as home:
        numerics = ["q8", "--kv", "f16"] if model.is_file() else ["bf16"]
        job = "--prompt", " ".join(TEXT.split()), "--precision", *numerics
        reply = reply_with(fault, model, Path(home), *job)
        if reply is None:
            return result | {"changes_nothing": True}
        for length in LENGTHS:
            cut = {key: one if key == "prompt_ids" else one[:length] for key, one in reply.items()}
            file = Path(home) / "reply.jsonl"
            file.write_text(json.dumps(cut))
            first = json.loads(_lockstep("check", file, "--model", model, "--json", "-"))["first"]
            if first is None:
                continue
            result["detected"] = result["detected"] or length
            if first["cause"] == fault.partition("=")[0]:
                return result | {"named": length, "fitted": first["diagnosis"]["parameter"]}
            if first["cause"]:
                result["misnamed"].append(f"`{first['cause']}` at {length}")
            if length >= 16 * result["detected"]:
                break  # more tokens only make the search slower
    return result


def _row(fault: str, home: Path) -> str:
    is_quantised = PLANS[fault.partition("=")[0]][1] == ONLY_IN_GGUF
    model = home / "smollm2-q4_0.gguf" if is_quantised else Path(os.environ["LOCKSTEP_SMOLLM2"])
    kept = home / f"{fault}.json"
    if not kept.exists():
        kept.write_text(json.dumps(tokens_needed(fault, model)))
    result = json.loads(kept.read_text())
    if result.get("changes_nothing"):
        return f"| `{fault}` | | | changes nothing here |"
    remarks = [f"misnamed {one}" for one in result["misnamed"]]
    if result.get("fitted"):
        remarks.append("{name} {value}".format(**result["fitted"]))
    cells = [result["detected"] or "unseen", result["named"] or "", "; ".join(remarks)]
    return f"| `{fault}` | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    in_the_model = [
        name for name, (sites, _) in PLANS.items() if sites[0] not in ("tokens", "positions")
    ]
    faults = [one for one in (*in_the_model, *OTHERS) if re.search(arguments.only, one)]
    print("| fault | detected | named | |\n| --- | --- | --- | --- |")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for row in pool.map(lambda fault: _row(fault, arguments.folder), faults):
            print(row, flush=True)


if __name__ == "__main__":
    main()
