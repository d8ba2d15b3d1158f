"""Holds each op of a described graph to PyTorch in f64, on seeded shapes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.described import described, tiny_models
from tests.support.program import listed, record
from tests.support.transformers_runs import lockstep, torch, transformers

F = torch.nn.functional
ROWS = 23


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def ranked(x):
    return x.argsort(dim=-1, descending=True, stable=True)


def whole(x):
    return (x * 9).floor().long()


def ids(x):
    """As many indices into the last axis as it is long, some of them repeated."""
    return whole(x).remainder(x.shape[-1])


def along_tokens(op):
    """For ops that take [batch, channels, tokens]."""
    return lambda x, p: op(x.flatten(2).transpose(1, 2), p).transpose(1, 2)


def attend(x, p, hidden, cap=0, kv_heads=2, sinks=False):
    q = x.transpose(1, 2)
    k, v = (one[:, :kv_heads].repeat_interleave(2 // kv_heads, 1) for one in (q.cos(), q.sin()))
    scores = q @ k.transpose(2, 3) * 0.3
    scores = (scores / cap).tanh() * cap if cap else scores
    at = torch.arange(x.shape[1])
    scores = scores.masked_fill((at > at[:, None]) | hidden(at[:, None], at), -torch.inf)
    if sinks:
        scores = torch.cat([scores, p.sinks.view(1, 2, 1, 1).expand(1, 2, len(at), 1)], -1)
    return (scores.softmax(-1)[..., : len(at)] @ v).transpose(1, 2)


def experts(x, p):
    chosen = x[0, :, 0, :5].topk(2).indices.flatten()
    return torch.bmm(p.experts[chosen], x.reshape(-1, x.shape[-1], 1)).view(1, -1, 2, 7)


def turned(x, _):
    x = wide(x)
    pairs = torch.view_as_complex(x[..., :6].reshape(1, -1, 2, 3, 2).contiguous())
    return torch.view_as_real(pairs * torch.polar(x[..., 6:9].abs(), x[..., 9:12]) * 2)


def solved(x, _):
    lower = x[..., :25].unflatten(-1, (5, 5)).tril(-1) + 2 * torch.eye(5, dtype=x.dtype)
    return torch.linalg.solve_triangular(lower, x[..., :10].unflatten(-1, (5, 2)), upper=False)


def overwritten(x, _):
    y = x.clone()
    y[..., 3:9] += y[..., 10:16] * 2
    y[..., 0] = 7
    y[y > 1] = 0.5
    return y


def as_is(name):
    return lambda x, _: getattr(torch, name)(x)


def of_positive(name):
    return lambda x, _: getattr(torch, name)(x.abs() + 0.1)


def with_weight(name):
    return lambda x, p: getattr(torch, name)(x, p.gain)


def of_integers(name):
    return lambda x, _: getattr(torch, name)(whole(x), whole(x.flip(-1)))


def of_truths(name):
    return lambda x, p: getattr(torch, name)(x > 0, p.gain > 0)


def reducing(name):
    return lambda x, _: getattr(torch, name)(x, -1)


def each(rule, names):
    return {name: rule(name) for name in names.split()}


# Each takes x of [1, tokens, 2, width], and a module with weights.
OPS = {
    **each(as_is, "abs neg exp expm1 sin cos tanh erf sigmoid relu sign floor ceil round trunc"),
    **each(of_positive, "reciprocal sqrt rsqrt log log1p log2"),
    **each(with_weight, "add sub mul div maximum minimum remainder lt le gt ge floor_divide"),
    **each(of_integers, "eq ne bitwise_and bitwise_or bitwise_xor"),
    **each(of_truths, "logical_and logical_or logical_xor"),
    **each(reducing, "sum prod amax amin mean var argmax argmin cumsum softmax log_softmax"),
    "logical_not": lambda x, _: ~(x > 0),
    "any_all": lambda x, _: torch.stack([(x > 2).any(-1), (x > -2).all(-1)], -1),
    "pow": lambda x, p: x.abs().pow(p.gain) + x**2 + 3**x,
    "silu": lambda x, _: F.silu(9 * x),
    "gelu": lambda x, _: F.gelu(3 * x),
    "gelu_tanh": lambda x, _: F.gelu(3 * x, approximate="tanh"),
    "softplus": lambda x, _: F.softplus(3 * x) + F.softplus(x, beta=2) + F.logsigmoid(x),
    "decomposed": lambda x, _: F.elu(x) + F.leaky_relu(x) + F.mish(x) + x.roll(3, -1),
    "alpha": lambda x, p: torch.add(x, p.gain, alpha=3) * (1 - x) * torch.sub(x, 2, alpha=2),
    "clamp": lambda x, p: x.clamp(-0.5, 0.3) + x.clamp(min=p.gain) + F.hardtanh(x),
    "where": lambda x, p: torch.where(x > 0, x, p.gain).masked_fill(x < -1, 4),
    "not_finite": lambda x, _: torch.stack([x.log().isnan(), (1 / x.relu()).isinf()], -1),
    "views": lambda x, _: x.transpose(2, 3)[:, :, 1::3].flip(-1).repeat(1, 1, 2, 1),
    "joined": lambda x, _: torch.cat([F.pad(x, (2, -3), value=5.0), -x[..., :4]], -1),
    "triangles": lambda x, _: x.tril(3) + 2 * x.triu(1),
    "overwritten": overwritten,
    "layer_norm": lambda x, p: F.layer_norm(x, x.shape[-1:], p.gain, p.gain.cos(), 0.01),
    "group_norm": lambda x, p: F.group_norm(x[0], 2, p.sinks, p.sinks.cos(), 0.01),
    "rms_norm": lambda x, p: F.rms_norm(x, x.shape[-1:], p.gain, 2**-7) + F.normalize(x, dim=-1),
    "complex": turned,
    "solve": solved,
    "topk": lambda x, _: torch.cat([x.topk(3).values, x.topk(2, largest=False).values], -1),
    "sort": lambda x, _: x.sort(-1).values + ranked(x) + x.max(-1, True)[0],
    "cummax": lambda x, _: x.cummax(-1).values + x.cummax(-1).indices,
    "gather": lambda x, p: x.gather(-1, ids(x)) + p.gain[whole(x).clamp(-9, 9)],
    "index": lambda x, p: p.matrix[ids(x).remainder(7), ids(x)],
    "scatter": lambda x, _: x.scatter(-1, ranked(x)[..., :4], x.cos()),
    "scatter_add": lambda x, _: x.scatter_add(-1, ids(x), x.cos()),
    "search": lambda x, _: sum(
        torch.searchsorted(torch.arange(-4, 5), whole(x), right=right) for right in (False, True)
    ),
    "linear": lambda x, p: F.linear(x[:, :, 0], p.matrix, p.gain[:7]),
    "linear_by_head": lambda x, p: torch.einsum("bthi,hoi->btho", x, p.experts[:2]),
    "outer_sum": lambda x, _: (wide(x)[..., None, :] * wide(x)[:, :, None, :, :].cos()).sum(-1),
    "lookup": lambda x, p: F.embedding(ids(x)[..., :3].remainder(7), p.matrix),
    "experts": experts,
    "positions": lambda x, _: x * torch.arange(1, 2 * x.shape[1], 2)[:, None, None],
    "scan": lambda x, _: x.cumsum(1),
    "convolution": along_tokens(
        lambda x, p: F.conv1d(x, p.filters, p.filters[:, 0, 0], 1, 3, 1, len(p.filters))[..., :-3]
    ),
    "attention": lambda x, p: attend(x, p, lambda query, key: key < 0),
    "window": lambda x, p: attend(x, p, lambda query, key: key <= query - 5, cap=2, kv_heads=1),
    "chunk": lambda x, p: attend(x, p, lambda query, key: key // 6 < query // 6, sinks=True),
    "other_mask": lambda x, p: attend(x, p, lambda query, key: (query - key) % 3 == 1),
}


class ProbeConfig(transformers.PreTrainedConfig):
    model_type = "probe"
    vocab_size: int = 320
    width: int = 32


class Probe(torch.nn.Module):
    def __init__(self, op, width):
        super().__init__()
        self.op = op
        shapes = {"gain": [width], "sinks": [2], "matrix": [7, width], "experts": [5, 7, width]}
        for name, shape in (shapes | {"filters": [2 * width, 1, 4]}).items():
            setattr(self, name, torch.nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.op(x, self).to(x.dtype) * 1


class ProbeModel(transformers.PreTrainedModel):
    config_class = ProbeConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Parameter(torch.randn(config.vocab_size, 2 * config.width))
        for name, op in OPS.items():
            self.add_module(f"of_{name}", Probe(op, config.width))
        self.post_init()

    def forward(self, input_ids, **_):
        x = F.embedding(input_ids, self.table)
        self.results = {
            path: probe(x.unflatten(-1, (2, -1))) for path, probe in self.named_children()
        }
        return transformers.modeling_outputs.CausalLMOutput(logits=F.linear(x, self.table))


transformers.AutoConfig.register("probe", ProbeConfig)
transformers.AutoModelForCausalLM.register(ProbeConfig, ProbeModel)


@pytest.fixture(scope="module", params=[31, 32, 33])
def both(request, tmp_path_factory):
    """PyTorch's results, the reference's, and the graph."""
    home = tmp_path_factory.mktemp("ops")
    torch.manual_seed(request.param)
    model = ProbeModel(ProbeConfig(width=request.param))
    subject = described(tiny_models.save_shaken(model, home / "model"))
    tokens = tiny_models.TOKENS[:ROWS]
    with torch.no_grad():
        model.double()(torch.tensor([tokens]))
    options = "--graph", subject.graph, "--tokens", listed(tokens), "--float64"
    trace = lockstep.load(record(subject.folder, home / "run.h5", *options))
    return model.results, trace, json.loads(subject.graph.read_text())


def test_every_op_equals_pytorch(both):
    expected, actual, _ = both

    def agrees(name):
        rows = actual[name].reshape(ROWS, -1), expected[name].reshape(ROWS, -1)
        return np.allclose(*rows, rtol=1e-11, atol=1e-12)

    assert [name for name in OPS if not agrees(f"of_{name}")] == []


def test_no_primitive_or_kind_of_node_is_left_out(both):
    graph = both[2]
    source = (Path(__file__).parents[2] / "reference/programs/primitives.cpp").read_text()
    primitives = set(re.findall(r'[({]"(\w+)"', source))
    assert len(primitives) > 50
    assert {step["op"] for one in graph["programs"] for step in one["steps"]} == primitives
    ops = [node["op"] for node in graph["nodes"]]
    assert {*ops} == {
        "given",
        "lookup",
        "linear",
        "indexed_linear",
        "choose",
        "attention",
        "program",
    }
    assert ops.count("attention") == 3
