"""A Llama folder of f32 weights, run in numpy, whose settings a test may get wrong."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np


def _read_safetensors(file):
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name.removeprefix("model.").removesuffix(".weight"): np.frombuffer(
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]], np.float32
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def to_bf16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype(np.uint32).view(np.float32)


@dataclass
class Llama:
    folder: Path
    theta: float = 0  # in place of the model's
    scale: float = 1  # on attention's own
    window: int = 0
    temperature: float = 1
    gelu: bool = False
    ffn_gain: tuple = (0, 1)  # a layer and its factor
    bf16: bool = False
    banned: int = -1  # a token that it never lists

    def __post_init__(self):
        self.config = json.loads((self.folder / "config.json").read_text())
        self.weights = _read_safetensors(self.folder / "model.safetensors")

    def _round(self, x):
        return to_bf16(x) if self.bf16 else x.astype(np.float32)

    def _norm(self, x, name):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return self._round(x / size * self.weights[name])

    def _product(self, x, name):
        return self._round(x @ self._round(self.weights[name]).T)

    def _attend(self, x, layer, cache):
        size, start = self.config["head_dim"], len(cache.get((layer, "k"), ()))
        q, k, v = (
            self._product(x, f"layers.{layer}.self_attn.{one}_proj").reshape(len(x), -1, size)
            for one in "qkv"
        )
        places = start + np.arange(len(x))
        base = self.theta or self.config["rope_theta"]
        turn = np.exp(1j * np.outer(places, base ** -(np.arange(0, size, 2) / size)))[:, None]
        q, k = ((one[..., : size // 2] + 1j * one[..., size // 2 :]) * turn for one in (q, k))
        q, k = (self._round(np.concatenate([one.real, one.imag], -1)) for one in (q, k))
        for name, rows in (("k", k), ("v", v)):
            cache[layer, name] = np.concatenate([cache.get((layer, name), rows[:0]), rows])
        k, v = (cache[layer, one].repeat(q.shape[1] // k.shape[1], 1) for one in "kv")
        scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * (self.scale / size**0.5)
        back = places[:, None] - np.arange(len(k))
        scores[:, (back < 0) | (back >= (self.window or np.inf))] = -np.inf
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.swapaxes(0, 1)
        context = self._round(mixed.swapaxes(0, 1).reshape(len(x), -1))
        return self._product(context, f"layers.{layer}.self_attn.o_proj")

    def _ffn(self, x, layer):
        gate, up = (self._product(x, f"layers.{layer}.mlp.{one}_proj") for one in ("gate", "up"))
        inner = 1.5957691 * (gate + 0.044715 * gate**3) if self.gelu else gate
        wide = self._round(gate / (1 + np.exp(-inner)) * up)
        gain = self.ffn_gain[1] if layer == self.ffn_gain[0] else 1
        return self._product(wide, f"layers.{layer}.mlp.down_proj") * gain

    def logprobs(self, ids, cache):
        """After the last of `ids`, which follow those in `cache`."""
        x = self._round(self.weights["embed_tokens"][ids])
        for layer in range(self.config["num_hidden_layers"]):
            h = self._norm(x, f"layers.{layer}.input_layernorm")
            x = self._round(x + self._attend(h, layer, cache))
            h = self._norm(x, f"layers.{layer}.post_attention_layernorm")
            x = self._round(x + self._ffn(h, layer))
        head = "lm_head" if "lm_head" in self.weights else "embed_tokens"
        logits = self._product(self._norm(x[-1:], "norm"), head)[0] / np.float64(self.temperature)
        return logits - np.logaddexp.reduce(logits)

    def reply(self, prompt, count, seed=0, top=20, among=None):
        """A line of a file of replies. It samples only `among` these ids, if they are given."""
        random, cache, fed = np.random.default_rng(seed), {}, list(prompt)
        line = {"prompt_ids": fed, "output_ids": [], "logprobs": [], "top_logprobs": []}
        for _ in range(count):
            row = self.logprobs(fed, cache)
            ids = np.arange(len(row)) if among is None else np.array(among)
            fed = [int(ids[np.argmax(row[ids] + random.gumbel(size=len(ids)))])]
            line["output_ids"] += fed
            line["logprobs"].append(float(row[fed[0]]))
            listed = [one for one in np.argsort(-row) if one != self.banned][:top]
            line["top_logprobs"].append({str(one): float(row[one]) for one in listed})
        return line if top else {key: line[key] for key in line if key != "top_logprobs"}
