"""Times the avx backend beside llama.cpp's llama-bench, as medians of interleaved runs."""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import Any

PHASES = ("prefill", "decode")


def json_from(*command: object) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL))


def time_ours(options: argparse.Namespace, model: Path, precision: str) -> dict[str, float]:
    result = json_from(
        *(options.lockstep, "bench", model, "--backend", "avx", "--precision", precision),
        *("--kv", "f16", "--threads", options.threads, "--repeats", 1, "--json", "-"),
        *("--prefill", options.prefill, "--decode", options.decode, "--depth", options.depth),
    )
    return {phase: result[phase]["tokens_per_second"] for phase in PHASES}


def time_theirs(options: argparse.Namespace, model: Path, flash: str) -> dict[str, float]:
    results = json_from(
        *(options.llama_bench, "-m", model, "-t", options.threads, "-fa", flash, "-r", 1),
        *("-p", options.prefill, "-n", options.decode, "-d", options.depth, "-o", "json"),
    )
    return {"prefill" if result["n_prompt"] else "decode": result["avg_ts"] for result in results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="from a build for this CPU")
    parser.add_argument("models", nargs="+", metavar="GGUF[:PRECISION]", help="q8 by default")
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prefill", type=int, default=256)
    parser.add_argument("--decode", type=int, default=32)
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    for named in options.models:
        path, _, precision = named.partition(":")
        model = Path(path)
        runs: dict[str, list[dict[str, float]]] = {"ours": [], "0": [], "1": []}
        for _ in range(options.runs):
            runs["ours"].append(time_ours(options, model, precision or "q8"))
            for flash in "01":
                runs[flash].append(time_theirs(options, model, flash))
        print(f"{model.stem:<12}", end="")
        for phase in PHASES:
            ours, *theirs = (
                statistics.median(run[phase] for run in all_) for all_ in runs.values()
            )
            # llama.cpp gets whichever of flash attention on and off suits it.
            print(f"{phase} {ours:7.1f} against {max(theirs):7.1f}", end="")
            print(f"{ours / max(theirs):6.2f}x   ", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
