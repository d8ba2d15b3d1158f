"""Picks the built-in families' sites out of llama.cpp's graph.

Nodes are known by the weights that they read, because their own names differ from one architecture
and version to the next.
"""

import re
from typing import Any

import numpy as np

from lockstep.dump import Dump
from lockstep_llama.recorder import Recorder
from lockstep_llama.tensors import Tensor

ARCHITECTURES = "llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"

_SITE_OF_WEIGHT = {
    "attn_norm": "attn_norm",
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_output": "o_proj",
    "post_attention_norm": "attn_post_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "ffn_gate",
    "ffn_up": "ffn_up",
    "ffn_down": "ffn_down",
    "post_ffw_norm": "ffn_post_norm",
    "output_norm": "final_norm",
}
_SLOT_OF_WEIGHT = {"MUL_MAT": 0, "MUL": 1, "ADD": 1}


def _weight_of(tensor: Tensor) -> str | None:
    """`attn_q` for a node that reads blk.3.attn_q.weight or its bias."""
    if tensor.op not in _SLOT_OF_WEIGHT:
        return None
    found = re.search(r"([^.#]*)\.(weight|bias)", tensor.source(_SLOT_OF_WEIGHT[tensor.op]).name)
    return found[1] if found else None


class FamilyRecorder(Recorder):
    def __init__(self, dump: Dump, heads: int, kv_heads: int, keeps_scores: bool) -> None:
        super().__init__(dump)
        self._heads, self._kv_heads, self._keeps_scores = heads, kv_heads, keeps_scores
        self._layer = -1
        self._sites: dict[str, Any] = {}  # of this layer; a later node may replace one

    def wants(self, tensor: Tensor) -> bool:
        if tensor.op == "SOFT_MAX" or tensor.name.startswith(("kq-", "kq_scaled")):
            return self._keeps_scores
        if tensor.op == "RMS_NORM":
            return self._layer < 0
        return tensor.op in ("ROPE", "ADD") or _weight_of(tensor) is not None

    def take(self, tensor: Tensor) -> None:
        sites = self._sites
        if weight := _weight_of(tensor):
            self._take_weighted(tensor, weight)
        elif tensor.op == "RMS_NORM":
            sites["embed"] = tensor.source(0).values()
        elif tensor.op == "ROPE":
            sites["q_rope" if tensor.name.startswith("Q") else "k_rope"] = tensor.values()
        elif tensor.op == "ADD":
            sites["layer_out" if "ffn_norm" in sites else "attn_residual"] = tensor.values()
        elif tensor.op == "SOFT_MAX":
            # llama.cpp scales the scores inside its softmax.
            scale = np.int32(tensor.settings[0]).view(np.float32)
            sites["attn_scores"] = scale * self._by_row(sites["attn_scores"])
            sites["attn_probs"] = self._by_row(tensor.values())
        else:
            sites["attn_scores"] = tensor.values()

    def finish_step(self, logits: Any) -> None:
        self._flush()
        self._layer = -1
        super().finish_step(logits)

    def _take_weighted(self, tensor: Tensor, weight: str) -> None:
        sites = self._sites
        if weight in ("attn_norm", "output_norm"):
            self._flush()
            self._layer = self._layer + 1 if weight == "attn_norm" else -1
        if weight in _SITE_OF_WEIGHT:
            sites[_SITE_OF_WEIGHT[weight]] = tensor.values()
        if weight == "attn_qkv":
            shares = {"q_proj": self._heads, "k_proj": self._kv_heads, "v_proj": self._kv_heads}
            self._split(tensor.values(), shares)
        if tensor.op == "MUL_MAT" and weight == "attn_output":
            sites["attn_context"] = tensor.source(1).values()
        if tensor.op == "MUL_MAT" and weight == "ffn_down":
            sites["ffn_act"] = tensor.source(1).values()
            if "ffn_gate" not in sites:
                self._split(sites["ffn_up"], {"ffn_gate": 1, "ffn_up": 1})

    def _by_row(self, values: Any) -> Any:
        """From heads x rows x cache slots to rows x heads x keys."""
        return values.reshape(self._heads, self.rows, -1).swapaxes(0, 1)[..., : self.length]

    def _split(self, fused: Any, shares: dict[str, int]) -> None:
        """Each site has its share of every row."""
        units = fused.reshape(self.rows, sum(shares.values()), -1)
        parts = np.split(units, np.cumsum([*shares.values()])[:-1], axis=1)
        self._sites.update(zip(shares, parts, strict=True))

    def _flush(self) -> None:
        for site, values in self._sites.items():
            self.write(site if self._layer < 0 else f"layers.{self._layer}.{site}", values)
        self._sites.clear()
