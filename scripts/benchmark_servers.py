"""Times a server with and without a recording, and prints the ratios as a Markdown row.

Usage: scripts/server-python vllm|sglang -m scripts.benchmark_servers vllm|sglang MODEL

Each time is the best of three, and includes sealing the dump.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lockstep

REQUESTS, PROMPT, REPLY = 4, 64, 16
MODES: dict[str, dict[str, Any] | None] = {
    "none": None,
    "layer outputs": {"layers_only": True},
    "every module": {},
}

Generate = Callable[[list[list[int]]], Any]


def _start_vllm(model: str) -> tuple[Any, Generate]:
    import vllm

    llm = vllm.LLM(model, enforce_eager=True, max_model_len=256)
    settings = vllm.SamplingParams(max_tokens=REPLY, temperature=0, ignore_eos=True)
    return llm, lambda prompts: llm.generate(prompts, settings, use_tqdm=False)


def _start_sglang(model: str) -> tuple[Any, Generate]:
    import sglang

    engine = sglang.Engine(
        model_path=model,
        device="cpu",
        max_total_tokens=4096,
        disable_decode_cuda_graph=True,
        disable_prefill_cuda_graph=True,
    )
    settings = {"max_new_tokens": REPLY, "temperature": 0, "ignore_eos": True}
    return engine, lambda prompts: engine.generate(input_ids=prompts, sampling_params=settings)


def main() -> None:
    starts = {"vllm": _start_vllm, "sglang": _start_sglang}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=starts)
    parser.add_argument("model")
    arguments = parser.parse_args()
    engine, generate = starts[arguments.server](arguments.model)
    ids = itertools.count(100)  # no prompt is ever found in the cache

    def measure(options: dict[str, Any] | None) -> tuple[float, float]:
        prompts = [list(itertools.islice(ids, PROMPT)) for _ in range(REQUESTS)]
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with nullcontext() if options is None else lockstep.record(engine, folder, **options):
                generate(prompts)
            seconds = time.perf_counter() - start
            return seconds, sum(file.stat().st_size for file in Path(folder).rglob("*.npy")) / 1e6

    rounds = [[measure(options) for options in MODES.values()] for _ in range(3)]
    (plain, _), *recorded = map(min, zip(*rounds, strict=True))
    cells = [f"{seconds / plain:.2f} times, {size:.0f} MB" for seconds, size in recorded]
    print(f"| {arguments.server} | {plain:.1f} s | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
