"""Records the sites of an unmodified transformers model into a dump folder."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import family_sites
from lockstep.module_sites import OF_EVERY_MODEL, ModuleWatcher

# From the finest to the coarsest.
_PRECISIONS = {
    "torch.float64": "f64",
    "torch.float32": "f32",
    "torch.float16": "f16",
    "torch.bfloat16": "bf16",
}
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state", "mems")


def _cache_in(values: Any) -> Any:
    found = (values.get(name) for name in _CACHE_ARGUMENTS) if isinstance(values, dict) else ()
    return next((cache for cache in found if cache is not None), None)


def _tokens_in(cache: Any) -> int | None:
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError, StopIteration):  # a recurrent state does not count them
        return None


def _is_unused(cache: Any) -> bool:
    try:
        return not cache.has_previous_state()
    except (AttributeError, ValueError):  # it has no recurrent layers
        return _tokens_in(cache) == 0


class _Recorder:
    def __init__(self, model: Any, folder: Path, skip: Collection[str]) -> None:
        self.meta = _describe(model)
        self.skip = skip
        self.folder = folder
        self.unfinished = folder / "UNFINISHED"  # so that half of a pass is not taken for all of it
        self.is_family = family_sites.covers(model)
        head = model.get_output_embeddings()
        self.head = next((path for path, one in model.named_modules() if one is head), "")
        self.step = -1
        self.steps_ended = 0
        self.depth = 0  # of calls of the model and of its decoder
        self.length = 0  # of the sequence, after this step
        self.rows = 0
        self.cache_counts = True
        self.at_each_step: Callable[[], None] = lambda: None
        # Of the sites that every step so far has had, and of this step's.
        self.widths: dict[str, int] = {}
        self.step_widths: dict[str, int] = {}

    def save_meta(self) -> None:
        (self.folder / "meta.json").write_text(json.dumps(self.meta))

    def save(self, name: str, values: Any) -> None:
        np.save(self.folder / f"step{self.step}" / f"{name}.npy", values)

    def keep(self, site: str, layer: int | None, module: str | None, tensor: Any) -> Any:
        if site == "embed":
            self.declare_precision(tensor)
        if site in self.skip or module in self.skip or module == self.head or self.depth == 0:
            return tensor
        name = site if layer is None else f"layers.{layer}.{site}"
        values = tensor.detach()
        if site == "logits":
            values = values.reshape(-1, values.shape[-1])
            self.save("logits.rows", np.arange(self.rows - len(values), self.rows))
        elif self.is_family:
            values = values[0]
            if site in ("attn_scores", "attn_probs"):
                values = self.with_every_key(values)
        else:
            values = self.by_row(values, site in OF_EVERY_MODEL)
            if values is None or (self.step > 0 and self.widths.get(name) != values.shape[1]):
                return tensor
            self.step_widths[name] = values.shape[1]
        if str(values.dtype) not in ("torch.float16", "torch.float64"):
            values = values.float()  # which holds bf16 and experts' numbers exactly
        self.save(name, values.cpu().numpy())
        return tensor

    def with_every_key(self, scores: Any) -> Any:
        """A sliding cache has dropped the oldest keys, but columns are positions."""
        from torch.nn.functional import pad

        return pad(scores, (max(0, self.length - scores.shape[-1]), 0))

    def by_row(self, values: Any, is_needed: bool) -> Any:
        """As [rows, width], or None unless it is clear which axis holds the rows."""
        axes = [axis for axis, size in enumerate(values.shape) if size == self.rows]
        is_clear = len(axes) == 1 or (axes and (self.rows == 1 or is_needed))
        if not is_clear or values.is_complex() or values.numel() == 0:
            return None
        return values.movedim(axes[0], 0).reshape(self.rows, -1)

    def declare_precision(self, like: Any) -> None:
        """Under autocast a product is coarser than its operands. The coarsest step counts."""
        one = like.new_ones(1, 1)
        of_products = _PRECISIONS[str((one @ one).dtype)]
        order = list(_PRECISIONS.values())
        if order.index(of_products) > order.index(self.meta["precision"]):
            self.meta["precision"] = of_products
            self.save_meta()

    def enter(self, module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        given = dict(zip(signature(module.forward).parameters, arguments, strict=False)) | named
        if given.get("pixel_values") is not None or given.get("mm_encoder_outputs"):
            raise ValueError("lockstep.record takes only text, not images")
        tokens, mask = given.get("input_ids"), given.get("attention_mask")
        is_padded = mask is not None and getattr(mask, "ndim", 0) == 2 and not mask.all()
        if tokens is None or len(tokens) != 1 or is_padded:
            raise ValueError("lockstep.record needs input_ids of one sequence, without padding")
        cached = self.tokens_before(_cache_in(given))
        self.unfinished.touch()
        self.step += 1
        (self.folder / f"step{self.step}").mkdir()
        self.save("tokens", tokens[0].cpu().numpy())
        if cached < self.length:
            self.save("rewind", [[0, cached]])
        self.rows = tokens.shape[1]
        if given.get("position_ids") is not None:
            self.save("positions", given["position_ids"].reshape(-1, self.rows)[0].cpu().numpy())
        self.length = cached + self.rows
        self.step_widths = {}
        self.at_each_step()

    def tokens_before(self, cache: Any) -> int:
        if cache is None:
            return 0
        cached = _tokens_in(cache) if self.cache_counts else None
        if cached is None:
            return 0 if _is_unused(cache) else self.length
        if cached > self.length:
            raise ValueError("the cache holds tokens from before lockstep.record began")
        return cached

    def finish(self, _module: Any, _arguments: Any, result: Any) -> None:
        if self.depth > 1:
            return
        if (cache := _cache_in(result)) is not None and not self.is_family:
            self.cache_counts = _tokens_in(cache) == self.length
        # A module that only some steps call, or that also sees the cached rows, is no site.
        for name in self.widths.keys() - self.step_widths.keys():
            for step in range(self.step):
                (self.folder / f"step{step}" / f"{name}.npy").unlink(missing_ok=True)
        self.widths = self.step_widths
        if not self.is_family:
            self.meta["sites"] = " ".join([*self.widths, "logits"])
            self.save_meta()
        self.steps_ended += 1
        if self.steps_ended == self.step + 1:  # the caller may have caught an error and gone on
            self.unfinished.unlink(missing_ok=True)

    def leave(self, *_: Any) -> None:
        self.depth -= 1


def _describe(model: Any) -> dict[str, Any]:
    source = Path(model.name_or_path)
    # Some models keep their embedding or their norms in f32.
    dtypes = {str(weight.dtype) for weight in model.parameters() if weight.is_floating_point()}
    if others := dtypes - _PRECISIONS.keys():
        raise ValueError(f"lockstep.record takes no model of {min(others)}")
    eager = model.config.get_text_config()._attn_implementation == "eager"
    return {
        "model": str(source.resolve()) if model.name_or_path and source.is_dir() else None,
        "backend": "transformers",
        "device": str(model.device),
        "qk_order": "halves",
        "precision": _PRECISIONS[max(dtypes, key=list(_PRECISIONS).index)],
        "numerics": {"attention": "eager" if eager else "fused"},
    }


@contextmanager
def record(
    model: Any, folder: str | os.PathLike[str], skip: Collection[str] = ()
) -> Iterator[Path]:
    """Makes each forward call of a causal language model a step in `folder`, which must be empty.

    The model computes what it would without this. The sites and modules in `skip` are left out.
    Under eager attention a built-in family also shows attn_scores and attn_probs, which grow with
    the square of the input.
    """
    if not all(hasattr(model, name) for name in ("named_modules", "config", "name_or_path")):
        raise TypeError(f"lockstep.record takes a transformers model, not a {type(model).__name__}")
    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    if any(target.iterdir()):
        raise FileExistsError(f"{target} is not empty")
    recorder = _Recorder(model, target, skip)
    recorder.save_meta()
    with ExitStack() as undo:
        keep = undo.enter_context
        watcher = ModuleWatcher(model, recorder.keep)
        # The caller may also run the model without its head.
        entries = {model, model.base_model, watcher.decoder}
        recorder.at_each_step = watcher.start_again
        for entry in entries:
            keep(entry.register_forward_pre_hook(recorder.enter, with_kwargs=True))
        if recorder.is_family:
            family_sites.FamilyWatcher(model, recorder.keep).attach(undo)
        watcher.attach(undo, every_module=not recorder.is_family)
        for entry in entries:
            keep(entry.register_forward_hook(recorder.finish))
            keep(entry.register_forward_hook(recorder.leave, always_call=True))
        yield target
