"""A Llama as vLLM and SGLang run it: the rows of several requests are flat, QKV is fused, RoPE and
the sums work in place, and add-and-norm normalises the unrounded sum."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file


def linear(*weights):
    module = torch.nn.Linear(1, 1, bias=False)
    module.weight = torch.nn.Parameter(torch.cat(weights), requires_grad=False)
    return module


class AddAndNorm(torch.nn.Module):
    def __init__(self, weight, eps):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(weight, requires_grad=False), eps

    def forward(self, x, residual):
        total = x.float() + residual.float()
        residual.copy_(total)
        x.copy_(torch.nn.functional.rms_norm(total, total.shape[-1:], eps=self.eps))
        return x.mul_(self.weight), residual


class Layer(torch.nn.Module):
    def __init__(self, config, weights):
        super().__init__()
        self.config, self.caches = config, {}
        self.input_layernorm = AddAndNorm(weights("input_layernorm"), config.rms_norm_eps)
        self.qkv_proj = linear(*(weights(f"self_attn.{one}_proj") for one in "qkv"))
        self.o_proj = linear(weights("self_attn.o_proj"))
        self.post_norm = AddAndNorm(weights("post_attention_layernorm"), config.rms_norm_eps)
        self.gate_up_proj = linear(weights("mlp.gate_proj"), weights("mlp.up_proj"))
        self.down_proj = linear(weights("mlp.down_proj"))

    def attend(self, qkv, positions, requests):
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        qkv = qkv.unflatten(1, (heads + 2 * kv_heads, -1))
        turned, pairs = qkv[:, : heads + kv_heads], qkv.shape[2] // 2
        angles = positions[:, None, None] * self.config.rope_theta ** (-torch.arange(pairs) / pairs)
        a, b = turned.float().chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        turned.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))
        out = torch.zeros_like(qkv[:, :heads])
        for row, request in enumerate(requests):
            cache = self.caches.setdefault(request, [])
            cache[positions[row] :] = [qkv[row, heads:].clone()]
            k, v = torch.stack(cache, 1).repeat_interleave(heads // kv_heads, 0).chunk(2)
            out[row] = torch.nn.functional.scaled_dot_product_attention(
                qkv[row, :heads, None], k, v
            )[:, 0]
        return out.flatten(1)

    def forward(self, x, residual, positions, requests):
        x, residual = self.input_layernorm(x, residual)
        x = self.o_proj(self.attend(self.qkv_proj(x), positions, requests))
        x, residual = self.post_norm(x, residual)
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(torch.nn.functional.silu(gate) * up), residual


class ServedLlama(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        stored = {name: x.bfloat16() for name, x in load_file(folder / "model.safetensors").items()}
        self.embed_tokens = torch.nn.Embedding.from_pretrained(stored["model.embed_tokens.weight"])
        self.layers = torch.nn.ModuleList(
            Layer(config, lambda name, index=index: stored[f"model.layers.{index}.{name}.weight"])
            for index in range(config.num_hidden_layers)
        )
        self.norm = AddAndNorm(stored["model.norm.weight"], config.rms_norm_eps)
        self.head = stored["lm_head.weight"]

    def forward(self, input_ids, positions, requests):
        x = self.embed_tokens(input_ids)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, positions, requests)
        return self.norm(x, residual)[0]

    def compute_logits(self, x):
        return x @ self.head.T


def batches():
    """Two requests with a chunked prefill. A third takes the place of the first."""
    done = {}
    for counts in ({"a": 9, "b": 6}, {"a": 1, "b": 5}, {"b": 1, "a": 1}, {"b": 1, "c": 4}):
        rows = [
            (key, done.get(key, 0) + row) for key, count in counts.items() for row in range(count)
        ]
        done |= {key: position + 1 for key, position in rows}
        yield SimpleNamespace(
            requests=[key for key, _ in rows],
            req_ids=list(counts),
            input_ids=torch.tensor([(ord(key) + 37 * position) % 500 for key, position in rows]),
            positions=torch.tensor([position for _, position in rows]),
            seq_lens=torch.tensor([done[key] for key in counts]),
            ends=torch.tensor(list(counts.values())).cumsum(0),
        )
