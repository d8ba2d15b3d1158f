"""Kernels of the usual kind, made of Triton's own reductions, scans and products.

They run under its interpreter, which has no arithmetic in bf16. So they widen what they load.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _load_row(x, width, BLOCK: tl.constexpr, other=0.0):
    places = tl.arange(0, BLOCK)
    return tl.load(x + tl.program_id(0) * width + places, places < width, other).to(tl.float32)


@triton.jit
def _store_row(y, values, width, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(y + tl.program_id(0) * width + places, values, places < width)


@triton.jit
def _swiglu(y, gate, up, width, BLOCK: tl.constexpr):
    g = _load_row(gate, width, BLOCK)
    _store_row(y, g * tl.sigmoid(g) * _load_row(up, width, BLOCK), width, BLOCK)


@triton.jit
def _rms_norm(y, x, gain, width, BLOCK: tl.constexpr):
    row, places = _load_row(x, width, BLOCK), tl.arange(0, BLOCK)
    g = tl.load(gain + places, places < width).to(tl.float32)
    _store_row(y, row * tl.rsqrt(tl.sum(row * row) / width + 1e-5) * g, width, BLOCK)


@triton.jit
def _softmax(y, x, width, BLOCK: tl.constexpr):
    _store_row(y, tl.softmax(_load_row(x, width, BLOCK, -float("inf"))), width, BLOCK)


@triton.jit
def _row_sum(y, x, width, BLOCK: tl.constexpr):
    tl.store(y + tl.program_id(0) * width, tl.sum(_load_row(x, width, BLOCK)))


@triton.jit
def _running_sum(y, x, width, BLOCK: tl.constexpr):
    _store_row(y, tl.cumsum(_load_row(x, width, BLOCK)), width, BLOCK)


@triton.jit
def _tile(x, rows, cols, height, width):
    mask = (rows[:, None] < height) & (cols[None, :] < width)
    return x + rows[:, None] * width + cols[None, :], mask


@triton.jit
def _product(y, a, b, m, n, k: tl.constexpr):
    rows, cols = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 32 + tl.arange(0, 32)
    sums = tl.zeros((32, 32), tl.float32)
    for first in range(0, k, 64):
        terms = first + tl.arange(0, 64)
        left, right = (
            tl.load(*_tile(a, rows, terms, m, k), 0.0),
            tl.load(*_tile(b, terms, cols, k, n), 0.0),
        )
        sums += tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="ieee")
    places, mask = _tile(y, rows, cols, m, n)
    tl.store(places, sums, mask)


@triton.jit
def _attention(y, q, k, v, length: tl.constexpr, WIDTH: tl.constexpr):
    """Flash attention: a running maximum, exp2, and weights rounded before their product."""
    head, cols = tl.program_id(0) * length * WIDTH, tl.arange(0, WIDTH)
    rows = tl.program_id(1) * 32 + tl.arange(0, 32)
    queries = tl.load(*_tile(q + head, rows, cols, length, WIDTH), 0.0).to(tl.float32)
    highest, total = tl.full((32,), -float("inf"), tl.float32), tl.zeros((32,), tl.float32)
    sums = tl.zeros((32, WIDTH), tl.float32)
    for first in range(0, length, 32):
        places = first + tl.arange(0, 32)
        keys = tl.load(*_tile(k + head, places, cols, length, WIDTH), 0.0).to(tl.float32)
        values = tl.load(*_tile(v + head, places, cols, length, WIDTH), 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (
            1.44269504 * WIDTH**-0.5
        )
        scores = tl.where(places[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * fading + tl.sum(weights, 1)
        narrow = weights.to(values.dtype).to(tl.float32)
        sums = sums * fading[:, None] + tl.dot(
            narrow, values.to(tl.float32), input_precision="ieee"
        )
    results, mask = _tile(y + head, rows, cols, length, WIDTH)
    tl.store(results, sums / total[:, None], mask)


def _by_row(kernel: Any, x: Any, *others: Any) -> Any:
    y = torch.empty_like(x)
    kernel[(len(x),)](y, x, *others, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


def swiglu(gate: Any, up: Any) -> Any:
    return _by_row(_swiglu, gate, up)


def rms_norm(x: Any, gain: Any) -> Any:
    return _by_row(_rms_norm, x, gain)


def softmax(x: Any) -> Any:
    return _by_row(_softmax, x)


def row_sum(x: Any) -> Any:
    return _by_row(_row_sum, x)[:, 0]


def running_sum(x: Any) -> Any:
    return _by_row(_running_sum, x)


def product(a: Any, b: Any) -> Any:
    y = a.new_empty(len(a), b.shape[1])
    _product[tuple(triton.cdiv(size, 32) for size in y.shape)](y, a, b, *y.shape, len(b))
    return y


def attention(q: Any, k: Any, v: Any) -> Any:
    y = torch.empty_like(q)
    _attention[(q.shape[0] * q.shape[1], triton.cdiv(q.shape[2], 32))](y, q, k, v, *q.shape[2:])
    return y
