"""Holds PyTorch's fused attention, and its gradient, to the formula that it stands for."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import lockstep


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v


def my_kernel(q: Any, k: Any, v: Any) -> Any:
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def random_tensors(count: int) -> list[Any]:
    torch.manual_seed(0)
    return [torch.randn(2, 4, 100, 64, dtype=torch.bfloat16) for _ in range(count)]


def test_forward() -> None:
    q, k, v = random_tensors(3)
    lockstep.assert_close(my_kernel(q, k, v), attention, q, k, v)


def test_backward() -> None:
    def gradients(grad: Any, *qkv: Any) -> Any:
        return torch.func.vjp(attention, *qkv)[1](grad)

    grad, *qkv = random_tensors(4)
    leaves = [one.clone().requires_grad_() for one in qkv]
    lockstep.assert_close(
        torch.autograd.grad(my_kernel(*leaves), leaves, grad), gradients, grad, *qkv
    )
