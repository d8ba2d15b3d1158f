"""Records every site from an unmodified transformers model, for one forward call."""

import sys
from unittest.mock import patch

import torch

MODULE_SITES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q_proj",
    "self_attn.k_proj": "k_proj",
    "self_attn.v_proj": "v_proj",
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "self_attn.qkv_proj": "qkv",
    "mlp.gate_up_proj": "gate_up",
    "self_attn.o_proj": "o_proj",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "": "layer_out",
}
POST_NORM_SITES = {
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
INPUT_SITES = {
    "attn_norm": "embed",
    "o_proj": "attn_context",
    "ffn_norm": "attn_residual",
    "ffn_down": "ffn_act",
}
SITES_WITH_HEADS = ("q_proj", "k_proj", "v_proj", "attn_context")


class Recorder:
    def __init__(self, model):
        self.head_dim = model.model.layers[0].self_attn.head_dim
        self.config = model.config
        self.layer = 0
        self.sites = {}

    def keep(self, site, tensor, heads_first=False):
        values = tensor[0].transpose(0, 1) if heads_first else tensor[0]
        if site in SITES_WITH_HEADS:
            values = values.reshape(len(values), -1, self.head_dim)
        in_layer = site not in ("embed", "final_norm", "logits")
        name = f"layers/{self.layer}/{site}" if in_layer else site
        self.sites.setdefault(name, values.double().numpy().copy())

    def parts(self, site, result):
        if site == "gate_up":
            return dict(zip(("ffn_gate", "ffn_up"), result.chunk(2, -1), strict=True))
        if site == "qkv":
            kv = self.config.num_key_value_heads * self.head_dim
            parts = result.split([result.shape[-1] - 2 * kv, kv, kv], -1)
            return dict(zip(("q_proj", "k_proj", "v_proj"), parts, strict=True))
        return {site: result}

    def hook(self, site):
        def record(_module, inputs, result):
            if site in INPUT_SITES:
                self.keep(INPUT_SITES[site], inputs[0])
            for name, part in self.parts(site, result).items():
                # Gemma 3 normalises Q and K after moving the heads to the front.
                self.keep(
                    name, part, heads_first=part.ndim == 4 and "gemma" in self.config.model_type
                )
            self.layer += site == "layer_out"

        return record

    def watch_rope(self, rotate):
        def watched(*arguments, **options):
            q, k = rotate(*arguments, **options)
            self.keep("q_rope", q, heads_first=True)
            self.keep("k_rope", k, heads_first=True)
            return q, k

        return watched

    def watch_softmax(self, softmax):
        def watched(scores, *arguments, **options):
            probs = softmax(scores, *arguments, **options)
            masked = scores < torch.finfo(scores.dtype).min / 2
            self.keep("attn_scores", scores.masked_fill(masked, 0), heads_first=True)
            self.keep("attn_probs", probs.to(scores.dtype), heads_first=True)
            return probs

        return watched


def record_sites(model, tokens):
    recorder = Recorder(model)
    hooks = [model.model.norm.register_forward_hook(recorder.hook("final_norm"))]
    for layer in model.model.layers:
        has_post_norms = hasattr(layer, "post_feedforward_layernorm")
        sites = MODULE_SITES | (POST_NORM_SITES if has_post_norms else {})
        for name, module in layer.named_modules():
            if name in sites:
                hooks.append(module.register_forward_hook(recorder.hook(sites[name])))
    source, functional = sys.modules[type(model).__module__], torch.nn.functional
    with (
        torch.no_grad(),
        patch.object(
            source, "apply_rotary_pos_emb", recorder.watch_rope(source.apply_rotary_pos_emb)
        ),
        patch.object(functional, "softmax", recorder.watch_softmax(functional.softmax)),
    ):
        recorder.keep("logits", model(torch.tensor([tokens])).logits)
    for hook in hooks:
        hook.remove()
    return recorder.sites
