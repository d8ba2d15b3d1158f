"""Products, attention, convolutions, scans and choices."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from scripts.formulas.by_row import by_autograd, gradient_of
from scripts.formulas.case import Case, normal, rounded, summed_in_bf16

HEADS = (2, 4, 100, 32)
FP8 = torch.float8_e4m3fn


def attention(q: Any, k: Any, v: Any, scale: float = 32**-0.5, window: int = 999) -> Any:
    k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    scores = (q @ k.transpose(2, 3) * scale).masked_fill(
        (behind < 0) | (behind >= window), -torch.inf
    )
    return scores.softmax(-1) @ v


def paged_attention(q: Any, keys: Any, values: Any, pages: Any, lengths: Any) -> Any:
    rows = []
    for one, own, length in zip(q, pages, lengths.tolist(), strict=True):
        k, v = (cache[own].flatten(0, 1)[:length] for cache in (keys, values))
        rows.append((k @ one / 8).softmax(0) @ v)
    return torch.stack(rows)


def _padded_attention(q: Any, keys: Any, values: Any, pages: Any, lengths: Any) -> Any:
    k, v = (cache[pages].flatten(1, 2) for cache in (keys, values))
    mask = torch.arange(k.shape[1]) < lengths[:, None, None]
    return F.scaled_dot_product_attention(q[:, None], k, v, mask)[:, 0]


def fp8_product(a: Any, b: Any, of_a: Any, of_b: Any, like: Any) -> Any:
    return (a.float() @ b.float().T * of_a * of_b).to(like.dtype)


def int4_product(x: Any, packed: Any, scales: Any, zero: float = 8) -> Any:
    levels = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - zero
    return x @ (levels.unflatten(1, (-1, 32)) * scales[..., None]).flatten(1).T


def decaying_sum(x: Any, rate: Any, narrow: Any = torch.float32) -> Any:
    decay, state, states = (5 + rate.float()).sigmoid(), torch.zeros(()), []
    for one in x.float():
        state = rounded(decay * state + one, narrow)
        states.append(state)
    return torch.stack(states).to(x.dtype)


def routing(x: Any, router: Any) -> Any:
    weights, chosen = (x @ router).float().softmax(-1).topk(4)
    return (weights / weights.sum(-1, True)).to(x.dtype), chosen


def experts(x: Any, logits: Any, matrices: Any, count: int = 2) -> Any:
    weights, chosen = logits.softmax(-1).topk(count)
    return (weights[..., None] * (x[:, None, None] @ matrices[chosen])[:, :, 0]).sum(1)


def _tf32(x: Any) -> Any:
    return (x.view(torch.int32) & -8192).view(torch.float32)


_sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)

CASES = {
    "product": Case(
        lambda a, b: a @ b,
        normal((70, 1000), (1000, 90)),
        {
            "last term": lambda a, b: a[:, :-1] @ b[:-1],
            "blocks in bf16": lambda a, b: summed_in_bf16(
                map(torch.mm, a.split(16, 1), b.split(16))
            ),
        },
        mlx=lambda mx, a, b: a @ b,
        triton="product",
    ),
    "linear and ReLU": Case(
        lambda x, w, b: F.linear(x, w, b / 4).relu(),
        normal((3, 20, 256), (96, 256), (96,)),
        {
            "bias after ReLU": lambda x, w, b: F.linear(x, w).relu() + b / 4,
            "one column": lambda x, w, b: F.linear(
                x, w, (b / 4).index_fill(0, torch.tensor(95), 0)
            ).relu(),
        },
        mlx=lambda mx, x, w, b: mx.maximum(mx.addmm(b / 4, x, w.T), 0),
    ),
    "f32 product": Case(
        lambda a, b, like: (a @ b).to(like.dtype).float(),
        normal((64, 256), (256, 64), (1,)),
        {
            "factors in bf16": lambda a, b, _: rounded(a) @ rounded(b),
            "factors in tf32": lambda a, b, _: _tf32(a) @ _tf32(b),
        },
        keeps_f32={0, 1},
    ),
    "fp8 product": Case(
        fp8_product,
        lambda: (
            torch.randn(32, 256).to(FP8),
            torch.randn(48, 256).to(FP8),
            1 + torch.rand(32, 1),
            1 + torch.rand(1, 48) / 20,
            torch.ones(1),
        ),
        {
            "one scale for all columns": lambda a, b, s, t, like: fp8_product(
                a, b, s, t.mean(), like
            )
        },
        fused=lambda a, b, s, t, like: torch._scaled_mm(a, b.T, s, t, out_dtype=like.dtype),
        keeps_f32={2, 3},
    ),
    "int4 product": Case(
        int4_product,
        lambda: (
            torch.randn(16, 256),
            torch.randint(256, (64, 128), dtype=torch.uint8),
            torch.rand(64, 8) / 8,
        ),
        {"zero point 7.5": partial(int4_product, zero=7.5)},
        mlx=lambda mx, x, packed, s: mx.quantized_matmul(
            x, packed.view(mx.uint32), s, -8 * s, group_size=32, bits=4
        ),
    ),
    "causal attention": Case(
        attention,
        normal(HEADS, HEADS, HEADS),
        {
            "scale 3% large": partial(attention, scale=1.03 * 32**-0.5),
            "first key lost in the last row": partial(attention, window=99),
        },
        fused=_sdpa,
        mlx=lambda mx, *x: mx.fast.scaled_dot_product_attention(*x, scale=32**-0.5, mask="causal"),
        triton="attention",
    ),
    "grouped, windowed attention": Case(
        partial(attention, window=48),
        normal(HEADS, (2, 2, 100, 32), (2, 2, 100, 32)),
        {"window 49": partial(attention, window=49)},
        fused=lambda *x: F.scaled_dot_product_attention(
            *x, torch.ones(100, 100).tril().triu(-47).bool(), enable_gqa=True
        ),
    ),
    "PyTorch's attention": Case(
        _sdpa,
        normal(HEADS, HEADS, HEADS),
        {"keys in fp8": lambda q, k, v: _sdpa(q, rounded(k, FP8), v)},
        mlx=lambda mx, *x: mx.fast.scaled_dot_product_attention(*x, scale=32**-0.5, mask="causal"),
        triton="attention",
    ),
    "paged attention": Case(
        paged_attention,
        lambda: (
            *normal((3, 64), (12, 16, 64), (12, 16, 64))(),
            torch.randperm(12).view(3, 4),
            torch.tensor([61, 17, 40]),
        ),
        {"one key too many": lambda q, k, v, pages, n: paged_attention(q, k, v, pages, n + 1)},
        fused=_padded_attention,
    ),
    "attention's gradient": Case(
        gradient_of(attention),
        normal(HEADS, HEADS, HEADS, HEADS),
        {"scale 5% large": gradient_of(partial(attention, scale=1.05 * 32**-0.5))},
        fused=by_autograd(_sdpa),
    ),
    "2-D convolution": Case(
        lambda x, w, b: F.conv2d(x, w, b, 2, 1),
        normal((2, 8, 17, 17), (12, 8, 3, 3), (12,)),
        {"edges repeated": lambda x, w, b: F.conv2d(F.pad(x, [1] * 4, "replicate"), w, b, 2)},
        mlx=lambda mx, x, w, b: (
            mx.conv2d(x.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1), 2, 1) + b
        ).transpose(0, 3, 1, 2),
    ),
    "causal convolution": Case(
        lambda x, w: F.silu(F.conv1d(F.pad(x, (3, 0)), w, groups=24)),
        normal((2, 24, 130), (24, 1, 4)),
        {
            "state lost at 128": lambda x, w: F.silu(
                torch.cat(
                    [F.conv1d(F.pad(one, (3, 0)), w, groups=24) for one in x.split(128, -1)], -1
                )
            )
        },
    ),
    "bilinear resize": Case(
        lambda x: F.interpolate(F.max_pool2d(x, 3, 2, 1), size=(20, 20), mode="bilinear"),
        normal((2, 3, 23, 23)),
        {
            "corners aligned": lambda x: F.interpolate(
                F.max_pool2d(x, 3, 2, 1), size=(20, 20), mode="bilinear", align_corners=True
            )
        },
    ),
    "running sum": Case(
        lambda x: x.cumsum(-1),
        normal((16, 500)),
        {
            "carry in bf16": lambda x: torch.stack(
                [summed_in_bf16(x.T[: end + 1]) for end in range(500)], -1
            )
        },
        mlx=lambda mx, x: x.astype(mx.float32).cumsum(-1).astype(x.dtype),
        triton="running_sum",
    ),
    "decaying sum": Case(
        decaying_sum,
        lambda: (torch.rand(160, 32), torch.randn(32)),
        {"state in bf16": partial(decaying_sum, narrow=torch.bfloat16)},
    ),
    "sort": Case(
        lambda x: tuple(x.round().sort(-1)),
        normal((20, 128), scale=20),
        {
            "last pair unsorted": lambda x: tuple(
                one[:, [*range(126), 127, 126]] for one in x.round().sort(-1)
            )
        },
        mlx=lambda mx, x: (
            mx.sort(x.round(), -1),
            127 - mx.argsort(x.round()[:, ::-1], -1).astype(mx.int64),
        ),
    ),
    "top-k routing": Case(
        routing,
        lambda: (torch.randn(200, 64), torch.randn(64, 32) / 8),
        {"last expert never chosen": lambda x, w: routing(x, w[:, :-1])},
    ),
    "experts": Case(
        experts,
        normal((40, 32), (40, 8), (8, 32, 48)),
        {"three experts": partial(experts, count=3)},
    ),
    "scatter-add": Case(
        lambda x, ids: torch.zeros(20, 32).index_add(0, ids, x.float()).to(x.dtype),
        lambda: (torch.randn(400, 32), torch.randint(20, (400,))),
        {"one update lost": lambda x, ids: torch.zeros(20, 32).index_add(0, ids[1:], x[1:])},
        mlx=lambda mx, x, ids: mx.zeros((20, 32)).at[ids].add(x.astype(mx.float32)).astype(x.dtype),
    ),
}
