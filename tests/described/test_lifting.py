"""Listed faults in graphs that spell RoPE, norms and gated activations out, each in its own way."""

import sys

import pytest

from tests.support.described import tiny
from tests.support.program import first

torch = pytest.importorskip("torch")

import lockstep  # noqa: E402

TOKENS = [(index * 37 + 5) % 150 for index in range(60)]


def other_pairs(model, monkeypatch):
    source = sys.modules[type(model).__module__]
    rotate = source.apply_rotary_pos_emb

    def faulty(q, k, cos, sin, *rest, **named):
        turned = cos.shape[-1]
        order = torch.arange(q.shape[-1])
        order[:turned] = order[:turned].reshape(-1, 2).t().flatten()
        if model.config.model_type != "cohere":  # which pairs neighbours itself
            order = order.argsort()
        moved = (one[..., order.argsort()] for one in (q, k))
        return [one[..., order] for one in rotate(*moved, cos, sin, *rest, **named)]

    monkeypatch.setattr(source, "apply_rotary_pos_emb", faulty)


def offset(model, _):
    rotary = model.base_model.rotary_emb
    forward = rotary.forward
    rotary.forward = lambda x, position_ids: forward(x, position_ids + 37)


def cast_frequencies(model, _):
    model.base_model.rotary_emb.to(torch.bfloat16)


def swapped(model, _):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.gate_proj(x) * mlp.act_fn(mlp.up_proj(x)))


def swapped_halves(model, _):
    mlp = model.model.layers[1].mlp

    def forward(x):
        up, gate = mlp.gate_up_proj(x).chunk(2, -1)
        return mlp.down_proj(up * mlp.activation_fn(gate))

    mlp.forward = forward


def gain(model, _):
    model.model.layers[1].post_attention_layernorm.weight.data += 1


def no_key_norm(model, _):
    model.model.layers[1].self_attn.k_norm.forward = lambda keys: keys


CASES = [
    *((kind, other_pairs, "rope-pairing", None) for kind in ("olmo2", "gpt_neox", "cohere")),
    *((kind, offset, "rope-position-offset", 37) for kind in ("olmo2", "gpt_neox", "cohere")),
    ("olmo2", cast_frequencies, "rope-low-precision", "bf16"),
    ("cohere", swapped, "gate-up-swapped", None),
    ("glm", swapped_halves, "gate-up-swapped", None),
    ("olmo2", gain, "norm-gain-offset", None),
    ("olmo2", no_key_norm, "qk-norm-skipped", None),
]


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(("kind", "change", "cause", "value"), CASES)
def test_is_named(tmp_path, monkeypatch, kind, change, cause, value, precision):
    described = tiny(kind, tmp_path)
    model = described.load(precision)
    change(model, monkeypatch)
    dump = described.record(model, tokens=TOKENS, steps=[48, 10, 1, 1])
    found = first("check", dump, *described.options)
    assert found["cause"] == cause
    if value is not None:
        assert found["diagnosis"]["parameter"]["value"] == value


def test_wrong_pairs_are_named_in_a_trained_model(smollm2, tmp_path, monkeypatch):
    """There the error of a large angle in f32 shows, and it moves with the pairs."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    other_pairs(model, monkeypatch)
    with lockstep.record(model, tmp_path / "dump"):
        model(torch.tensor([TOKENS]))
    found = first("check", tmp_path / "dump", "--spec", "transformers", "--layers", 0)
    assert found["cause"] == "rope-pairing"
