"""Times assert_close on a small call, a large product and a long attention.

Usage: python -m scripts.formula_bench

It needs torch, and lockstep on PATH. Memory is the peak of this process while it judges, above what
it held before, and the peak of the lockstep program.
"""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from lockstep import assert_close


def _seconds(work: Callable[[], Any], times: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return median(once() for _ in range(times))


def _megabytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) // 1000


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v


def _judge_attention(heads: int, tokens: int, times: int) -> float:
    qkv = torch.randn(3, 1, heads, tokens, 64).bfloat16()
    fused = scaled_dot_product_attention(*qkv, is_causal=True)
    return _seconds(lambda: assert_close(fused, attention, *qkv), times)


def main() -> None:
    torch.manual_seed(0)
    print(f"the first call, with PyTorch's late imports: {_judge_attention(4, 64, 1):.2f} s")
    print(f"attention, 4 heads of 64 tokens: {_judge_attention(4, 64, 21):.3f} s")

    before = _megabytes("VmRSS")
    seconds = _judge_attention(8, 8192, 1)
    own, program = (
        _megabytes("VmHWM") - before,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    )
    print(f"attention, 8 heads of 8,192 tokens: {seconds:.1f} s, {own} + {program // 1000} MB")

    a, b = torch.randn(2, 4096, 4096).bfloat16()
    wide = a.float(), b.float()
    product = torch.mm(*wide).bfloat16()
    theirs = _seconds(lambda: torch.mm(*wide), 3)
    ours = _seconds(lambda: assert_close(product, torch.mm, a, b), 3)
    print(f"a 4096² product in bf16: {ours:.2f} s, {ours / theirs:.1f} times PyTorch's in f32")


if __name__ == "__main__":
    main()
