"""Each formula is run by PyTorch too, whose result must pass, and must fail once it is changed."""

import random
from functools import partial

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch.utils._pytree import tree_leaves  # noqa: E402

from lockstep import assert_close  # noqa: E402
from scripts.formula_survey import CASES, DTYPES, runs_of  # noqa: E402


def gradient(function, x):
    result, backward = torch.func.vjp(function, x)
    return backward(result.cos())


def written(x, index, values):
    y = x.clone()
    y[index] = values
    return y


def by_autograd(x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(leaf.softmax(-1).square().sum(), leaf)


FILTERS = torch.linspace(-1, 1, 4 * 2 * 3 * 2).view(4, 2, 3, 2)
# Of x, which is [2, 4, 9, 11].
FORMULAS = {
    "strided views": lambda x: (
        x.permute(3, 1, 0, 2)[1::3, :, :, None].expand(-1, -1, -1, 2, -1) * 3
    ),
    "a list as index": lambda x: x[[1, 0], :, [2, 8]] + x[0, :, 3, range(2)].T[..., None],
    "a mask of the input": lambda x: (x * 3)[x > 0.5],
    "written under a mask": lambda x: written(x, x < 0, x.exp()[x < 0]),
    "written by a list": lambda x: written(x, (slice(None), [0, 3]), 7.0),
    "a number from the input": lambda x: x / x.abs().max().item(),
    "grouped convolution": lambda x: F.conv2d(x, FILTERS, None, (2, 1), (1, 2), (1, 2), 2),
    "transposed convolution": lambda x: F.conv_transpose2d(x, FILTERS, None, 2, 1, 1, 2),
    "convolution in 3-D": lambda x: F.conv3d(x[:, None], FILTERS[:, None], padding=1),
    "a convolution's gradient": partial(gradient, lambda x: F.conv2d(x, FILTERS, None, 2, 1, 1, 2)),
    "the gradient of its filters": partial(
        gradient, lambda x: F.conv2d(x, x[..., :3, :2], None, 3)
    ),
    "autograd": by_autograd,
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "mean pool": lambda x: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=False),
    "mean pool with its padding": lambda x: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
    "reflected edges": lambda x: F.pad(x, (2, 0, 1, 3), "reflect"),
    "norms of any order": lambda x: [
        x.norm(order, -1) for order in (0, 1, 3, torch.inf, -torch.inf)
    ],
    "scans": lambda x: (x.cumprod(-1), x.logcumsumexp(2), *x.cummin(1)),
    "ranks": lambda x: (x.median(), x.kthvalue(3, 2)[0]),
    "complex numbers": lambda x: torch.polar(x.abs(), x) * torch.complex(x, x[0]),
    "signed nibbles": lambda x: ((x.argsort(-1).to(torch.uint8) << 4).to(torch.int8) >> 4) * x,
    "the bits of an input": lambda x: (x.view(torch.int32) >> 23) & 255,
    "a cast to fp8": lambda x: (x * 9).to(torch.float8_e4m3fn).float(),
    "truth values": lambda x: (x * 3 > 1) & (x.exp() < 3),
    "mean by place": lambda x: x.scatter_reduce(3, x.argsort(-1) // 3, x * 2, "mean"),
    "LSTM": lambda x: torch.lstm_cell(
        x[0, 0], (x[0, 1, :, :2], x[0, 2, :, :2]), x[1, 0, :8], x[1, 1, :8, :2]
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_pytorch_agrees(name):
    torch.manual_seed(0)
    x, formula = torch.randn(2, 4, 9, 11), FORMULAS[name]
    results = tree_leaves(formula(x))
    assert_close(results, formula, x)
    with pytest.raises(AssertionError, match="DIVERGED"):
        assert_close(formula(x.flip(-1).flip(0)), formula, x)


def random_step(chance, shape):
    axis, other = chance.sample(range(3), 2)
    return chance.choice(
        [
            lambda x: x.transpose(axis, other) * 1.5,
            lambda x: x.transpose(axis, other).reshape(x.shape),
            lambda x: x - x.mean(axis, True),
            lambda x: x.softmax(axis) * shape[axis],
            lambda x: x + x.roll(1, axis),
            lambda x: torch.cat(x.chunk(2, axis)[::-1], axis),
            lambda x: x.cumsum(axis) / 8,
            lambda x: x @ x[:, :32].mT @ x[:, :32] / 256,
            lambda x: x.clone().mul_(x.narrow(axis, 1, 1)),
            lambda x: x.gather(axis, x.new_ones(x.shape, dtype=torch.int64).cumsum(other) % 7),
        ]
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_result_of_many_tiles_is_as_if_computed_whole(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    shape = chance.sample([64, 67, 96], 3)
    steps = [random_step(chance, shape) for _ in range(4)]

    def formula(x):
        for step in steps:
            x = step(x)
        return x

    x = torch.randn(shape, dtype=torch.float64)
    assert_close(formula(x), formula, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_survey_has_no_false_alarm_and_misses_nothing_in_f32(name):
    pytest.importorskip("mlx.core")
    for dtype in DTYPES:
        for run in runs_of(name, dtype, without="compile|Triton|ONNX", with_wrong=dtype == "f32"):
            assert run.outcome == ("pass" if run.is_right else "fail"), f"{run}: {run.report}"
