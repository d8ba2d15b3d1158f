"""lockstep.assert_close: what it lets a kernel do, what it does not, and what it says."""

import re
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

import lockstep  # noqa: E402
from lockstep import CouldNotJudge, assert_close  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(34)


def report(actual, formula, *inputs, **options):
    with pytest.raises(AssertionError) as raised:
        assert_close(actual, formula, *inputs, **options)
    return str(raised.value)


def attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_fused_kernel_passes_and_its_constant_is_fitted(dtype):
    qkv = torch.randn(3, 2, 4, 100, 32).to(dtype)
    assert_close(F.scaled_dot_product_attention(*qkv, is_causal=True), attention, *qkv)
    text = report(F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.2), attention, *qkv)
    assert "the constant in div; value 5, the model says 5.656854" in text


@pytest.mark.parametrize(
    "where, words",
    [
        (np.s_[:, :, 96:], "axis 2: the last 4 of 100 (96-99); axis 3: all 128"),
        (np.s_[:, 2], "axis 0: all 2; axis 1: only place 2 (of 4); axis 2: all 100"),
        (np.s_[..., 31::32], "axis 3: 1 in every 32, from 31 to 127 (of 128)"),
        (np.s_[1, 3, 17, 5], "[1, 3, 17, 5]: expected"),
    ],
)
def test_it_says_where_the_wrong_values_lie(where, words):
    x = torch.randn(2, 4, 100, 128)
    y = x.exp()
    y[where] += 1
    assert words in report(y, torch.exp, x)


def test_a_result_of_one_axis_is_placed_too():
    x = torch.randn(1000)
    y = x.exp()
    y[992:] = 0
    assert "all 0; axis 0: the last 8 of 1000 (992-999)" in report(y, torch.exp, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_dropped_tail_is_counted(dtype):
    a, b = torch.randn(40, 300).to(dtype), torch.randn(300, 50).to(dtype)
    assert re.search("tail-skipped.*count 12;", report(a[:, :288] @ b[:288], torch.mm, a, b))


def in_parts(a, b, size, dtype):
    total = torch.zeros((), dtype=dtype)
    for left, right in zip(a.split(size, 1), b.split(size), strict=True):
        total = (total + left.float() @ right.float()).to(dtype)
    return total.to(a.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_may_be_split_but_not_narrowed_unless_that_is_stated(dtype):
    a, b = torch.randn(40, 1024).to(dtype), torch.randn(1024, 50).to(dtype)
    assert_close(in_parts(a, b, 64, torch.float32), torch.mm, a, b)
    narrow = in_parts(a, b, 64, dtype)
    assert re.search("precision-lower.*sums were kept", report(narrow, torch.mm, a, b))
    assert_close(narrow, torch.mm, a, b, numerics="split_k=16")


def test_tf32_fails_unless_it_is_stated():
    a, b = torch.randn(2, 64, 64)
    cut = [(one.view(torch.int32) & -8192).view(torch.float32) for one in (a, b)]
    assert "type tf32; the factors of products are cut off" in report(
        torch.mm(*cut), torch.mm, a, b
    )
    assert_close(torch.mm(*cut), torch.mm, a, b, precision="tf32")
    coarse = a.bfloat16().float() @ b.bfloat16().float()
    assert "type bf16" in report(coarse, torch.mm, a, b, precision="tf32")
    assert_close(coarse, torch.mm, a, b, precision="bf16")


def test_f64_is_held_to_f64():
    x = torch.randn(30, 40, dtype=torch.float64)
    assert_close(F.layer_norm(x, [40]), lambda x: F.layer_norm(x, [40]), x)
    assert "DIVERGED" in report(
        F.layer_norm(x.float(), [40]).double(), lambda x: F.layer_norm(x, [40]), x
    )


def test_additions_may_be_regrouped():
    a, b, c = torch.randn(3, 100, 300).bfloat16()
    assert_close(a + (b + c / 64), lambda a, b, c: a + b + c / 64, a, b, c)


def test_a_sum_may_start_from_its_bias():
    x, w, total = torch.randn(20, 4000) / 1000, torch.randn(4000, 30), torch.full((30,), 900.0)
    bias = total.clone()
    for column, row in zip(x.T, w, strict=True):
        total = total + column[:, None] * row
    assert_close(total, torch.addmm, bias, x, w)


def test_terms_may_come_in_long_runs_of_one_sign():
    flat, edges = 0.5 + torch.rand(200, 1).expand(200, 768), torch.rand(384, 300) / 10 + 1
    edges = torch.cat([edges, -edges.flip(0)])
    assert_close(in_parts(flat, edges + 0.01, 1, torch.float32), torch.mm, flat, edges + 0.01)


def test_a_rounded_value_that_is_used_again_and_again_is_no_fault():
    def grow(x, rate):
        factor = rate.sigmoid() + 0.5
        for _ in range(400):
            x = x * factor
        return x

    x, rate = torch.randn(8, 64), torch.randn(64) / 100
    assert_close(grow(x, rate), grow, x, rate)
    assert "DIVERGED" in report(grow(x, rate) * 1.001, grow, x, rate)


def test_an_error_too_small_for_any_one_value_fails_together():
    x = torch.randn(100, 100).bfloat16()
    assert "together" in report((x.float().exp() * 1.01).bfloat16(), torch.exp, x)


def test_nan_a_wrong_type_a_broadcast_and_a_missing_result_all_fail():
    x = torch.rand(1, 8).expand(4, 8)
    assert "NaN" in report(x.exp().index_fill(1, torch.tensor(3), torch.nan), torch.exp, x)
    assert "DIVERGED" in report((-x).log(), lambda x: (-x).log(), x)
    assert "is of torch.float64, where" in report(x.double().exp(), torch.exp, x)
    assert "has shape [1, 8], where the formula gives [4, 8]" in report(x[:1].exp(), torch.exp, x)
    assert "there are 1 results" in report(x.exp(), lambda x: (x.exp(), x.sin()), x)
    assert "is a float" in report(1.0, torch.sum, x)


def test_infinities_must_be_where_the_formula_has_them():
    x, mask = torch.randn(20, 30), torch.rand(20, 30) < 0.2

    def formula(x, mask):
        return x.masked_fill(mask, -torch.inf).log_softmax(-1)

    y = formula(x, mask)
    assert_close(y, formula, x, mask)
    for wrong in (y.clamp(min=-1e30), y.masked_fill(mask, torch.inf), formula(x, mask | (x > 2))):
        assert "DIVERGED" in report(wrong, formula, x, mask)


@pytest.mark.parametrize(
    "formula, words",
    [
        (torch.lgamma, "it uses aten.lgamma, which the reference lacks"),
        (lambda x: F.dropout(x), "which the reference lacks"),
        (lambda x: (x * 3).view(torch.int32).float(), "aten.view.dtype"),
        (lambda x: x * 0, "zeros would have passed"),
        (lambda x: (x.bfloat16() + 1000 - 1000).float(), "zeros would have passed"),
        (lambda x: x if (x * x).sum() > 1 else -x, "depends on its values"),
        (lambda x: x[:0], "gives no values"),
    ],
)
def test_what_cannot_be_judged_is_no_pass(formula, words):
    x = torch.rand(8, 16)
    with pytest.raises(CouldNotJudge, match=words):
        assert_close(formula(x), formula, x)


def test_a_formula_that_gives_nan_is_not_the_kernels_fault():
    x = torch.full((4, 8), -torch.inf)
    with pytest.raises(CouldNotJudge, match=r"gives NaN at \[0, 0\]"):
        assert_close(torch.zeros(4, 8), lambda x: x.softmax(-1), x)


def last_first(x, count):
    """Top-k, with ties broken the other way."""
    values, places = x.flip(-1).sort(descending=True, stable=True)
    return values[:, :count], x.shape[-1] - 1 - places[:, :count]


def test_ties_may_be_broken_in_any_way():
    x, table = torch.randint(6, (30, 40)).float(), torch.randn(40, 8)

    def formula(x):
        values, places = x.topk(10)
        return values, places.int(), table[places].sum(1)

    values, places = last_first(x, 10)
    assert_close((values, places.int(), table[places].sum(1)), formula, x)
    assert_close(places[:, 0], lambda x: x.argmax(-1), x)
    assert_close(places.flip(-1), lambda x: x.topk(10, sorted=False)[1], x)
    assert "DIVERGED" in report(places.flip(-1), lambda x: x.topk(10)[1], x)
    assert "DIVERGED" in report(
        last_first(x, 40)[1], lambda x: x.argsort(descending=True, stable=True), x
    )
    assert "DIVERGED" in report(places[:, [0, 0]], lambda x: x.topk(2)[1], x)
    places[7, 9] = x[7].argmin()
    assert "[7, 9]: expected" in report(places, lambda x: x.topk(10)[1], x)


def test_a_near_tie_may_go_either_way_also_where_the_choice_is_not_returned():
    x, router, table = (
        torch.randn(500, 64).bfloat16(),
        torch.randn(64, 16).bfloat16(),
        torch.randn(16, 8),
    )

    def formula(x, router):
        return table[(x @ router).topk(2)[1]].sum(1)

    assert not torch.equal(formula(x, router), formula(x.float(), router.float()))
    assert_close(formula(x, router), formula, x, router)
    assert_close((x @ router).topk(4), lambda x, router: (x @ router).topk(4), x, router)
    assert "DIVERGED" in report(formula(x, router) * 1.001, formula, x, router)


def test_a_gradient_is_a_formula():
    q, k, v, grad = torch.randn(4, 1, 2, 40, 16).bfloat16()

    def backward(grad, *qkv):
        return torch.func.vjp(attention, *qkv)[1](grad)

    leaves = [one.clone().requires_grad_() for one in (q, k, v)]
    fused = F.scaled_dot_product_attention(*leaves, is_causal=True)
    dq, dk, dv = torch.autograd.grad(fused, leaves, grad)
    assert_close((dq, dk, dv), backward, grad, q, k, v)
    assert report((dq, dk * 1.1, dv), backward, grad, q, k, v).startswith("DIVERGED at result1\n")


def test_a_module_is_a_formula_and_is_left_as_it_was():
    module = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    x = torch.randn(2, 10, 32)
    with torch.inference_mode():
        fast = module(x)
        assert_close(fast, module, x)
    assert torch.equal(module(x), module(x)) and module.linear1.weight.grad is None
    module.norm2.eps = 1e-2
    assert "norm-eps" in report(fast, module, x)


def test_inputs_are_not_changed_by_a_formula_that_works_in_place():
    x = torch.randn(8, 16)
    before = x.clone()
    assert_close((x * 2 + 1, x * 2), lambda x: (x.mul_(2) + 1, x), x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("framework", ["mlx.core", "jax.numpy"])
def test_results_and_inputs_may_come_from_another_framework(framework, dtype):
    xp = pytest.importorskip(framework)
    x = xp.array(torch.randn(20, 30).numpy()).astype(getattr(xp, dtype))
    assert_close(xp.tanh(x), torch.tanh, x)
    assert "DIVERGED" in report(xp.tanh(x) * 1.05, torch.tanh, x)


def test_numpy_serves_with_any_strides():
    x = np.random.default_rng(0).normal(size=(20, 30)).astype(np.float32)[::-1, ::2]
    assert_close(np.exp(x).sum(), lambda x: x.exp().sum(), x)
    assert "float64" in report(np.exp(x.astype(float)), torch.exp, x)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="may be 'tf32'"):
        assert_close(torch.ones(1), torch.exp, torch.zeros(1), precision="fast")
    with pytest.raises(CouldNotJudge, match="split_j"):
        assert_close(torch.ones(1), torch.exp, torch.zeros(1), numerics="split_j=2")


def test_pytest_points_at_the_callers_line(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import torch, lockstep\n"
        "def test_it():\n"
        "    lockstep.assert_close(torch.ones(9), torch.exp, torch.ones(9))\n"
    )
    package = f"pythonpath={lockstep.__path__[0]}/.."
    command = [sys.executable, "-m", "pytest", "--tb=line", "-o", package, "test_mine.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "test_mine.py:3: AssertionError: DIVERGED at result" in printed


def test_many_like_keys_beside_a_sink():
    """The rounding of the sink's score then moves all the other weights together."""
    torch.manual_seed(0)
    q = torch.randn(4, 64, 32) * 0.1 + 1.5
    k, v = torch.randn(4, 2048, 32) * 0.05 + 0.5, torch.randn(4, 2048, 32) * 0.1 + 1
    k[:, 0], v[:, 0] = 1.8, 0

    def attention(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    inputs = [one.bfloat16() for one in (q, k, v)]
    assert_close(attention(*inputs), attention, *inputs)
