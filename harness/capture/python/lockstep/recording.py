"""Records every site of an unmodified transformers model into a dump folder."""

import json
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

# From the finest to the coarsest.
_PRECISIONS = {
    "torch.float64": "f64",
    "torch.float32": "f32",
    "torch.float16": "f16",
    "torch.bfloat16": "bf16",
}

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
    "": ("layer_out",),
}
_RESULTS_WITH_POST_NORMS = _RESULTS | {
    "post_attention_layernorm": ("attn_post_norm",),
    "pre_feedforward_layernorm": ("ffn_norm",),
    "post_feedforward_layernorm": ("ffn_post_norm",),
}
# Sites that no module returns, by the site of the module that takes them.
_INPUTS = {"o_proj": "attn_context", "ffn_norm": "attn_residual", "ffn_down": "ffn_act"}
_WITH_HEADS = ("q_proj", "k_proj", "v_proj", "attn_context")


class _Recorder:
    def __init__(self, model: Any, folder: Path, skip: Collection[str]) -> None:
        decoder = model.get_decoder()
        self.meta = _describe(model)
        self.skip = skip
        self.config = decoder.config
        self.head_dim: int = decoder.layers[0].self_attn.head_dim
        self.folder = folder
        self.unfinished = folder / "UNFINISHED"  # so that half of a pass is not taken for all of it
        self.step = -1
        self.steps_ended = 0
        self.length = 0  # of the sequence, after this step
        self.rows = 0
        self.layer = 0
        self.attending = False
        self.wrapper_inputs: dict[str, Any] = {}

    def save_meta(self) -> None:
        (self.folder / "meta.json").write_text(json.dumps(self.meta))

    def save(self, name: str, values: Any) -> None:
        np.save(self.folder / f"step{self.step}" / f"{name}.npy", values)

    def keep(self, site: str, tensor: Any, heads_first: bool = False) -> None:
        if site in self.skip:
            return
        values = tensor.detach()[0]
        if heads_first:
            values = values.transpose(0, 1)
        if site in _WITH_HEADS:
            values = values.reshape(len(values), -1, self.head_dim)
        if str(values.dtype) == "torch.bfloat16":  # numpy has none, and f32 holds it exactly
            values = values.float()
        outside = site in ("embed", "final_norm", "logits")
        self.save(site if outside else f"layers.{self.layer}.{site}", values.cpu().numpy())

    def enter_wrapper(self, module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        inputs = dict(zip(signature(module.forward).parameters, arguments, strict=False)) | named
        if inputs.get("pixel_values") is not None or inputs.get("mm_encoder_outputs"):
            raise ValueError("lockstep.record takes only text, not images")
        self.wrapper_inputs = inputs

    def leave_wrapper(self, _module: Any, _inputs: Any, _result: Any) -> None:
        self.wrapper_inputs = {}

    def declare_precision(self, like: Any) -> None:
        """Under autocast a product is coarser than its operands. The coarsest step counts."""
        one = like.new_ones(1, 1)
        of_products = _PRECISIONS[str((one @ one).dtype)]
        order = list(_PRECISIONS.values())
        if order.index(of_products) > order.index(self.meta["precision"]):
            self.meta["precision"] = of_products
            self.save_meta()

    def start_step(self, _module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = named if named.get("input_ids") is not None else named | self.wrapper_inputs
        tokens = arguments[0] if arguments else given.get("input_ids")
        mask: Any = given.get("attention_mask")
        cache = named.get("cache", named.get("past_key_values"))  # renamed in transformers 5
        if tokens is None or len(tokens) != 1 or (getattr(mask, "ndim", 0) == 2 and not mask.all()):
            raise ValueError("lockstep.record needs input_ids of one sequence, without padding")
        cached = 0 if cache is None else int(cache.get_seq_length())
        if cached > self.length:
            raise ValueError("the cache holds tokens from before lockstep.record began")
        self.unfinished.touch()
        self.step += 1
        (self.folder / f"step{self.step}").mkdir()
        self.save("tokens", tokens[0].cpu().numpy())
        if cached < self.length:
            self.save("rewind", [[0, cached]])
        if named.get("position_ids") is not None:
            self.save("positions", named["position_ids"][0].cpu().numpy())
        self.rows = tokens.shape[1]
        self.length = cached + self.rows

    def start_layer(self, layer: int, _module: Any, arguments: tuple[Any, ...]) -> None:
        self.layer = layer
        self.attending = True
        if layer == 0:
            self.declare_precision(arguments[0])
            self.keep("embed", arguments[0])

    def keep_result(self, sites: tuple[str, ...], _module: Any, inputs: Any, result: Any) -> None:
        if sites[0] in _INPUTS:
            self.keep(_INPUTS[sites[0]], inputs[0])
            self.attending = False
        if isinstance(result, tuple):  # a layer of transformers 4
            result = result[0]
        kv_width = self.config.num_key_value_heads * self.head_dim
        widths = [result.shape[-1] - 2 * kv_width, kv_width, kv_width]
        parts = result.split(widths, -1) if len(sites) == 3 else result.chunk(len(sites), -1)
        for site, part in zip(sites, parts, strict=True):
            # Gemma 3 normalises Q and K after moving the heads to the front.
            self.keep(site, part, heads_first=part.ndim == 4 and "gemma" in self.config.model_type)

    def keep_logits(self, _module: Any, _inputs: Any, result: Any) -> None:
        logits = result[0] if isinstance(result, tuple) else result.logits
        self.keep("logits", logits)
        if "logits" not in self.skip:
            self.save("logits.rows", np.arange(self.rows - logits.shape[1], self.rows))
        self.mark_finished()

    def end_step(self, _module: Any, _inputs: Any, _result: Any) -> None:
        self.steps_ended += 1

    def mark_finished(self) -> None:
        if self.steps_ended == self.step + 1:  # the caller may have caught an error and gone on
            self.unfinished.unlink(missing_ok=True)

    def rotate(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        q, k = original(*arguments, **named)
        if self.attending:
            self.keep("q_rope", q, heads_first=True)
            self.keep("k_rope", k, heads_first=True)
        return q, k

    def softmax(
        self,
        functional: Any,
        original: Callable[..., Any],
        scores: Any,
        *arguments: Any,
        **named: Any,
    ) -> Any:
        probs = original(scores, *arguments, **named)
        if self.attending:
            # A sliding cache has dropped the oldest keys, but columns are positions.
            dropped = (max(0, self.length - scores.shape[-1]), 0)
            self.keep("attn_scores", functional.pad(scores, dropped), heads_first=True)
            self.keep(
                "attn_probs", functional.pad(probs.to(scores.dtype), dropped), heads_first=True
            )
        return probs


def _describe(model: Any) -> dict[str, Any]:
    source = Path(model.name_or_path)
    eager = model.get_decoder().config._attn_implementation == "eager"
    return {
        "model": str(source.resolve()) if model.name_or_path and source.is_dir() else None,
        "backend": "transformers",
        "device": str(model.device),
        "qk_order": "halves",
        "precision": _PRECISIONS[str(model.dtype)],
        "numerics": {"attention": "eager" if eager else "fused"},
    }


@contextmanager
def record(
    model: Any, folder: str | os.PathLike[str], skip: Collection[str] = ()
) -> Iterator[Path]:
    """Makes each forward call of a causal language model a step in `folder`, which must be empty.

    The model computes what it would without this. Only eager attention shows its scores.
    The sites in `skip` are left out: attn_scores and attn_probs grow with the square of the input.
    """
    import torch

    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    if any(target.iterdir()):
        raise FileExistsError(f"{target} is not empty")

    decoder = model.get_decoder()
    recorder = _Recorder(model, target, skip)
    recorder.save_meta()
    with ExitStack() as undo:
        keep = undo.enter_context
        # A model that also takes images embeds the ids itself, so its decoder never sees them.
        wrapper = model.base_model
        if wrapper is not decoder:
            keep(wrapper.register_forward_pre_hook(recorder.enter_wrapper, with_kwargs=True))
            keep(wrapper.register_forward_hook(recorder.leave_wrapper, always_call=True))
        keep(decoder.register_forward_pre_hook(recorder.start_step, with_kwargs=True))
        for index, layer in enumerate(decoder.layers):
            keep(layer.register_forward_pre_hook(partial(recorder.start_layer, index)))
            has_post_norms = hasattr(layer, "post_feedforward_layernorm")
            results = _RESULTS_WITH_POST_NORMS if has_post_norms else _RESULTS
            for name, module in layer.named_modules():
                if name in results:
                    keep(module.register_forward_hook(partial(recorder.keep_result, results[name])))
        keep(decoder.norm.register_forward_hook(partial(recorder.keep_result, ("final_norm",))))
        keep(decoder.register_forward_hook(recorder.end_step))
        keep(model.register_forward_hook(recorder.keep_logits))

        # RoPE and softmax are functions, which no hook reaches.
        source, functional = sys.modules[type(decoder).__module__], torch.nn.functional
        keep(
            patch.object(
                source,
                "apply_rotary_pos_emb",
                partial(recorder.rotate, source.apply_rotary_pos_emb),
            )
        )
        keep(
            patch.object(
                functional, "softmax", partial(recorder.softmax, functional, functional.softmax)
            )
        )
        yield target
    recorder.mark_finished()  # a call of the decoder alone gives no logits
