"""The sites inside a layer of the built-in families, under the names that those give them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

from lockstep.module_sites import Tap
from lockstep.patching import wrapped

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3")

# By a module's name within its layer: the sites that its result holds.
_RESULTS = {
    "input_layernorm": ("attn_norm",),
    "self_attn.q_proj": ("q_proj",),
    "self_attn.k_proj": ("k_proj",),
    "self_attn.v_proj": ("v_proj",),
    "self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "self_attn.q_norm": ("q_norm",),
    "self_attn.k_norm": ("k_norm",),
    "self_attn.o_proj": ("o_proj",),
    "post_attention_layernorm": ("ffn_norm",),
    "mlp.gate_proj": ("ffn_gate",),
    "mlp.up_proj": ("ffn_up",),
    "mlp.gate_up_proj": ("ffn_gate", "ffn_up"),
    "mlp.down_proj": ("ffn_down",),
}
_RESULTS_WITH_POST_NORMS = _RESULTS | {
    "post_attention_layernorm": ("attn_post_norm",),
    "pre_feedforward_layernorm": ("ffn_norm",),
    "post_feedforward_layernorm": ("ffn_post_norm",),
}
# Sites that no module returns, by the site of the module that takes them.
_INPUTS = {"o_proj": "attn_context", "ffn_norm": "attn_residual", "ffn_down": "ffn_act"}
WITH_HEADS = ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "q_rope", "k_rope", "attn_context")


def covers(model: Any) -> bool:
    try:
        decoder = model.get_decoder()
        source = sys.modules[type(decoder).__module__]
        return (
            model.config.model_type in (*_FAMILIES, "gemma3")
            and decoder.layers[0].self_attn.head_dim > 0
            and hasattr(source, "apply_rotary_pos_emb")
        )
    except AttributeError:
        return False


class FamilyWatcher:
    """It shows the tap each site as [1, rows, ...]."""

    def __init__(self, model: Any, tap: Tap, has_scores: bool = True) -> None:
        self.decoder = model.get_decoder()
        self.tap, self.has_scores = tap, has_scores
        self.head_dim: int = self.decoder.layers[0].self_attn.head_dim
        self.layer = 0
        self.attending: int | None = None  # the thread, as other models call the same functions

    def attach(self, undo: ExitStack) -> None:
        from torch.nn import functional

        keep = undo.enter_context
        for index, layer in enumerate(self.decoder.layers):
            keep(layer.register_forward_pre_hook(partial(self._enter, index)))
            has_post_norms = hasattr(layer, "post_feedforward_layernorm")
            results = _RESULTS_WITH_POST_NORMS if has_post_norms else _RESULTS
            for name, module in layer.named_modules():
                sites = results.get(name, ("",))
                if sites[0] in _INPUTS:
                    keep(module.register_forward_pre_hook(partial(self._take_input, sites[0])))
                if name in results:
                    keep(module.register_forward_hook(partial(self._take_result, sites)))
        # RoPE and softmax are functions, which no hook reaches.
        source = sys.modules[type(self.decoder).__module__]
        keep(wrapped(source, "apply_rotary_pos_emb", self._rotate))
        if self.has_scores:
            keep(wrapped(functional, "softmax", self._softmax))

    def _tapped(self, site: str, tensor: Any, heads_first: bool = False) -> Any:
        shown = tensor.transpose(1, 2) if heads_first else tensor
        if site in WITH_HEADS and shown.ndim == 3:
            shown = shown.unflatten(-1, (-1, self.head_dim))
        result = self.tap(site, self.layer, None, shown)
        if result is shown:
            return tensor
        return result.transpose(1, 2) if heads_first else result.reshape(tensor.shape)

    def _enter(self, layer: int, _module: Any, _arguments: Any) -> None:
        self.layer = layer
        self.attending = get_ident()

    def _take_input(self, site: str, _module: Any, arguments: Any) -> Any:
        self.attending = None
        return self._tapped(_INPUTS[site], arguments[0]), *arguments[1:]

    def _take_result(self, sites: tuple[str, ...], _module: Any, _inputs: Any, result: Any) -> Any:
        import torch

        config = self.decoder.config
        if len(sites) == 1:
            # Gemma 3 normalises Q and K after moving the heads to the front.
            return self._tapped(sites[0], result, result.ndim == 4 and "gemma" in config.model_type)
        kv_width = config.num_key_value_heads * self.head_dim
        widths = [result.shape[-1] - 2 * kv_width, kv_width, kv_width]
        parts = result.split(widths, -1) if len(sites) == 3 else result.chunk(2, -1)
        tapped = [self._tapped(site, part) for site, part in zip(sites, parts, strict=True)]
        return result if tapped[0] is parts[0] else torch.cat(tapped, -1)

    def _rotate(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        q, k = original(*arguments, **named)
        if self.attending != get_ident():
            return q, k
        return self._tapped("q_rope", q, True), self._tapped("k_rope", k, True)

    def _softmax(self, original: Any, scores: Any, *arguments: Any, **named: Any) -> Any:
        probs = original(scores, *arguments, **named)
        if self.attending == get_ident():
            self._tapped("attn_scores", scores, True)
            self._tapped("attn_probs", probs.to(scores.dtype), True)
        return probs
