"""Times `check` on 64 sequences of 256 tokens, as one batch and one by one.

Usage: benchmark_batches.py. It needs transformers, and LOCKSTEP_PROGRAM or build/lockstep.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import lockstep

PROGRAM = os.environ.get("LOCKSTEP_PROGRAM", Path(__file__).parents[1] / "build" / "lockstep")
SHAPE = ["--layers", "2", "--hidden", "256", "--ffn", "512", "--heads", "4", "--kv-heads", "2"]
SEQUENCES, STEPS = 64, [240] + [1] * 16


def seconds_to_check(model: Any, ids: Any, dump: Path) -> float:
    cache = transformers.DynamicCache()
    with torch.no_grad(), lockstep.record(model, dump, ["attn_scores", "attn_probs"]):
        for part in ids.split(STEPS, 1):
            model(part, past_key_values=cache)
    command = [PROGRAM, "check", dump, "--products", "openblas"]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run([PROGRAM, "make-model", "-o", folder / "model", *SHAPE], check=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
        torch.manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (SEQUENCES, sum(STEPS)))
        together = seconds_to_check(model, ids, folder / "batch")
        apart = sum(
            seconds_to_check(model, ids[[line]], folder / str(line)) for line in range(SEQUENCES)
        )
    print(f"together {together:.1f} s, one by one {apart:.1f} s: {together / apart:.2f} times")


if __name__ == "__main__":
    main()
