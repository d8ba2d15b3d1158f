"""Times the cuda backend beside transformers in bf16, as medians of interleaved runs."""

import argparse
import inspect
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache


def per_second(work: Callable[[], object], repeats: int) -> float:
    """The median rate of calls, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1 / statistics.median(times[1:])


def copy_bandwidth() -> float:
    """Bytes read and written each second by a copy within the device."""
    source = torch.randint(255, (2**32,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2.0 * len(source) * per_second(lambda: target.copy_(source), 9)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def time_transformers(model: Any, prefill: int, decode: int) -> tuple[float, float]:
    """Like `lockstep bench`, it fills a cache and brings only the last row's logits to the host."""
    tokens = torch.randint(model.config.vocab_size, (1, prefill), device="cuda")

    # transformers 5 has had both names.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )

    def feed(steps: int, rows: int) -> None:
        cache = {keyword: DynamicCache(config=model.config)}
        for _ in range(steps):
            model(tokens[:, :rows], use_cache=True, logits_to_keep=1, **cache).logits.cpu()

    prefills = per_second(lambda: feed(1, prefill), 9)
    return prefill * prefills, decode * per_second(lambda: feed(decode, 1), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder of bf16 weights")
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    command = [options.lockstep, "bench", options.model, "--backend=cuda", "--precision=bf16"]
    command += ["--kv=bf16", f"--prefill={options.prefill}", f"--decode={options.decode}"]
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, device_map="cuda"
    )
    ours, theirs = [], []
    for _ in range(options.runs):
        ours.append(json.loads(subprocess.check_output([*command, "--json", "-"])))
        theirs.append(time_transformers(model, options.prefill, options.decode))

    print(ours[0]["device"])
    speeds = {}
    for index, phase in enumerate(("prefill", "decode")):
        speeds[phase] = statistics.median(run[phase]["tokens_per_second"] for run in ours)
        peer = statistics.median(run[index] for run in theirs)
        print(f"{phase:<8}{speeds[phase]:9.1f} tokens/s, transformers {peer:9.1f}", end="")
        print(f"{speeds[phase] / peer:7.2f}x")
    read, copied = speeds["decode"] * ours[0]["weight_bytes"], copy_bandwidth()
    print(f"decode reads {read / 1e9:.0f} GB/s, {read / copied:.0%} of a copy's {copied / 1e9:.0f}")


if __name__ == "__main__":
    main()
