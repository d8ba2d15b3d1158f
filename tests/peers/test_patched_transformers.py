"""Faults that Lockstep's own table did not plant, so that it cannot merely agree with itself."""

import pytest

from tests.support.families import RECIPES
from tests.support.program import first, make_model, place
from tests.support.transformers_runs import DTYPES, TOKENS, load, run_recorded, torch, transformers

LLAMA = transformers.models.llama.modeling_llama
PATCHES = {}


def patch(cause, where, value=None, recipe="llama", attention="eager"):
    def register(change):
        PATCHES[change.__name__] = (change, cause, where, value, recipe, attention)

    return register


@patch("norm-eps", (0, "attn_norm"), 0.003)
def epsilon(model, _):
    model.layers[0].input_layernorm.variance_epsilon = 3e-3


@patch("norm-gain-offset", (1, "ffn_norm"))
def gain(model, _):
    model.layers[1].post_attention_layernorm.weight.data += 1


@patch("qk-norm-skipped", (2, "k_norm"), recipe="qwen3")
def no_key_norm(model, _):
    model.layers[2].self_attn.k_norm.forward = lambda keys: keys


@patch("embed-scale", (None, "embed"), 1, recipe="gemma2")
def unscaled_embedding(model, _):
    model.embed_tokens.embed_scale.fill_(1)


@patch("weight-transposed", (2, "ffn_down"))
def transposed(model, _):
    weight = model.layers[2].mlp.down_proj.weight
    weight.data = weight.data.reshape(weight.shape[1], -1).t()


@patch("weight-wrong-layer", (3, "v_proj"), 1)
def other_layer(model, _):
    model.layers[3].self_attn.v_proj.weight = model.layers[1].self_attn.v_proj.weight


@patch("tail-skipped", (1, "ffn_down"), 32)
def whole_tiles_only(model, _):
    down = model.layers[1].mlp.down_proj
    down.forward = lambda x: x[..., :320] @ down.weight[:, :320].t()


@patch("bias-dropped", (0, "k_proj"), recipe="qwen2")
def no_bias(model, _):
    model.layers[0].self_attn.k_proj.bias = None


@patch("rope-theta", (0, "q_rope"), 500000)
def base(model, _):
    model.rotary_emb.inv_freq = 500000 ** -(torch.arange(8) / 8)


@patch("rope-scaling", (0, "q_rope"), recipe="llama-linear")
def unscaled_frequencies(model, _):
    model.rotary_emb.inv_freq *= 4


@patch("rope-low-precision", (0, "q_rope"), "bf16")
def frequencies_cast_with_the_model(model, _):
    model.rotary_emb.to(torch.bfloat16)


@patch("rope-pairing", (0, "q_rope"))
def neighbours(_, monkeypatch):
    def rotate(q, k, cos, sin):
        cos, sin = (x[:, None, :, :8].repeat_interleave(2, -1) for x in (cos, sin))
        turned = (torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) for x in (q, k))
        return [x * cos + y * sin for x, y in zip((q, k), turned, strict=True)]

    monkeypatch.setattr(LLAMA, "apply_rotary_pos_emb", rotate)


def move_positions(model, move):
    forward = model.rotary_emb.forward
    model.rotary_emb.forward = lambda x, position_ids: forward(x, move(position_ids))


@patch("rope-position-restart", (0, "q_rope"))
def restart(model, _):
    move_positions(model, lambda positions: positions - positions[0, 0])


@patch("rope-position-offset", (0, "q_rope"), 700)
def offset(model, _):
    move_positions(model, lambda positions: positions + 700)


@patch("attn-scale", (2, "attn_scores"), 0.0625)
def scaled_twice(model, _):
    model.layers[2].self_attn.scaling **= 2


@patch("gqa-mapping", (0, "attn_scores"))
def tiled_heads(_, monkeypatch):
    monkeypatch.setattr(LLAMA, "repeat_kv", lambda heads, count: heads.repeat(1, count, 1, 1))


def change_sdpa(monkeypatch, causal, values=lambda _keys, values: values):
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def faulty(q, k, v, **named):
        named |= {} if causal is None else {"attn_mask": None, "is_causal": causal(q)}
        return sdpa(q, k, values(k, v), **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)


@patch("mask-missing", (0, "attn_context"), attention="sdpa")
def no_mask(_, monkeypatch):
    change_sdpa(monkeypatch, lambda _: False)


@patch("mask-offset", (0, "attn_context"), attention="sdpa")
def causal_from_the_corner(_, monkeypatch):
    change_sdpa(monkeypatch, lambda q: q.shape[2] > 1)


@patch("cache-k-as-v", (0, "attn_context"), attention="sdpa")
def keys_as_values(_, monkeypatch):
    change_sdpa(monkeypatch, None, lambda keys, _: keys)


@patch("softcap-missing", (1, "attn_scores"), recipe="gemma2")
def no_cap(model, _):
    model.layers[1].self_attn.attn_logit_softcapping = None


@patch("activation-kind", (3, "ffn_act"), "gelu")
def gelu(model, _):
    model.layers[3].mlp.act_fn = torch.nn.GELU()


@patch("gate-up-swapped", (1, "ffn_act"))
def swapped(model, _):
    mlp = model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.gate_proj(x) * mlp.act_fn(mlp.up_proj(x)))


# These are on no list, and each resembles one that is. The first is no single change.


@patch(None, (1, "attn_norm"))
def layer_norm(model, _):
    norm = model.layers[1].input_layernorm
    norm.forward = lambda x: torch.layer_norm(x, x.shape[-1:], norm.weight)


@patch("norm-eps", (0, "attn_norm"), 0.02)
def epsilon_outside_the_root(model, _):
    norm = model.layers[0].input_layernorm
    norm.forward = lambda x: norm.weight * x / (x.square().mean(-1, True).sqrt() + 0.02)


@patch("wrong-constant", (0, "q_proj"), 2, recipe="qwen2")
def bias_twice(model, _):
    model.layers[0].self_attn.q_proj.bias.data *= 2


@patch("wrong-constant", (0, "q_rope"), 0.98)
def slower_frequencies(model, _):
    model.rotary_emb.inv_freq *= 0.98


@patch("wrong-constant", (0, "q_rope"))
def turned_backwards(model, _):
    move_positions(model, lambda positions: -positions)


@patch("wrong-keys", (0, "attn_context"), recipe="mistral", attention="sdpa")
def window_too_wide(model, _):
    model.config.sliding_window += 1


@patch("wrong-keys", (0, "attn_context"), attention="sdpa")
def values_one_row_late(_, monkeypatch):
    change_sdpa(monkeypatch, None, lambda _, values: values.roll(1, 2))


@patch("wrong-function", (2, "ffn_act"))
def quick_gelu(model, _):
    model.layers[2].mlp.forward = lambda x, mlp=model.layers[2].mlp: mlp.down_proj(
        (gate := mlp.gate_proj(x)) * torch.sigmoid(1.702 * gate) * mlp.up_proj(x)
    )


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("name", PATCHES)
def test_is_placed_and_named(tmp_path, monkeypatch, name, precision):
    change, cause, where, value, recipe, attention = PATCHES[name]
    model = load(make_model(tmp_path / "model", *RECIPES[recipe]), DTYPES[precision], attention)
    change(model.model, monkeypatch)
    # An error in a frequency needs some positions to grow.
    tokens = TOKENS * (5 if cause == "rope-low-precision" else 1)
    dump = run_recorded(model, tokens, tmp_path, [len(tokens) - 12, 10, 1, 1])
    found = first("check", dump)
    assert (place(found), found["cause"]) == (where, cause)
    if value is not None:
        assert found["diagnosis"]["parameter"]["value"] == value
