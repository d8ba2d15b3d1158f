"""Times trace, record, diff, verify and golden beside hooked transformers, numpy and h5diff.

Lockstep and h5diff are timed as whole processes. transformers and numpy are timed in this one, with
their imports and the model's loading left out. The figures are medians of interleaved runs.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import lockstep

RTOL, ATOL = 1e-3, 1e-3


def dump(model: Any, tokens: list[int], folder: Path, skip: Collection[str] = ()) -> None:
    with torch.inference_mode(), lockstep.record(model, folder, skip):
        model(torch.tensor([tokens]))


def run_plainly(model: Any, tokens: list[int]) -> None:
    with torch.inference_mode():
        model(torch.tensor([tokens]))


def compare_with_numpy(expected: Path, actual: Path) -> None:
    with h5py.File(expected) as one, h5py.File(actual) as other:

        def visit(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                np.allclose(other[name][()], item[()], rtol=RTOL, atol=ATOL)

        one.visititems(visit)


def run(*command: object) -> None:
    words = list(map(str, command))
    if subprocess.run(words, capture_output=True, check=False).returncode not in (0, 1):
        raise RuntimeError(f"{words[:2]} failed")


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = [1 + 37 * index % 30000 for index in range(options.tokens)]
    job = [options.model, "--tokens", ",".join(map(str, tokens)), "--steps", len(tokens)]
    expected, actual, fresh = folder / "expected.h5", folder / "actual.h5", folder / "fresh"
    program = options.lockstep
    run(program, "trace", *job, "--backend", "reference", "--products", "openblas", "-o", expected)
    run(program, "trace", *job, "--backend", "avx", "-o", actual)
    with h5py.File(actual) as trace:
        inner_sites = {*trace["layers/0"], "attn_scores", "attn_probs", "final_norm"} - {
            "layer_out"
        }
    tasks: dict[str, Callable[[], None]] = {
        "trace": lambda: run(program, "trace", *job, "--backend", "avx", "-o", fresh / "trace.h5"),
        "hooked dump": lambda: dump(model, tokens, fresh),
        "layer outputs": lambda: dump(model, tokens, fresh, inner_sites),
        "unrecorded": lambda: run_plainly(model, tokens),
        "golden": lambda: run(program, "golden", options.model, "-o", fresh / "golden.h5"),
        "diff": lambda: run(program, "diff", expected, actual, "--rtol", RTOL, "--atol", ATOL),
        "cat": lambda: run("sh", "-c", 'cat "$0" "$1" >/dev/null', expected, actual),
        "numpy": lambda: compare_with_numpy(expected, actual),
        "h5diff": lambda: run("h5diff", "-q", "-d", ATOL, expected, actual),
        "verify": lambda: run(program, "verify", *job, "--backend", "avx"),
    }
    times: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(options.runs):
        for name, task in tasks.items():
            fresh.mkdir()
            start = time.perf_counter()
            task()
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(fresh)
    return {name: statistics.median(runs) for name, runs in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder")
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--runs", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(parser.parse_args(), Path(folder))

    seconds["two dumps and numpy"] = 2 * seconds["hooked dump"] + seconds["numpy"]
    for ours, theirs in (
        ("trace", "hooked dump"),
        ("layer outputs", "unrecorded"),
        ("diff", "cat"),
        ("diff", "numpy"),
        ("diff", "h5diff"),
        ("verify", "two dumps and numpy"),
    ):
        print(f"{ours:<14}{seconds[ours]:6.2f} s   {theirs:<20}{seconds[theirs]:6.2f} s", end="")
        print(f"{seconds[ours] / seconds[theirs]:7.2f}")
    print(f"{'golden':<14}{seconds['golden']:6.2f} s")


if __name__ == "__main__":
    main()
