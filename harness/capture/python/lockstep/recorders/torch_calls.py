"""How a PyTorch model is called, and what its tensors are named: transformers' way, or another."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from lockstep import family_sites
from lockstep.dump import Dump, Request
from lockstep.module_sites import OF_EVERY_MODEL, ModuleWatcher
from lockstep.recorders.torch_taps import as_array, tap_modules

_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "kv_cache", "kv_caches")
_POSITIONS = ("position_ids", "positions", "input_pos", "start_pos", "pos")


def _named_in(values: Any, names: tuple[str, ...]) -> Any:
    found = (values.get(name) for name in names) if isinstance(values, dict) else ()
    return next((one for one in found if one is not None), None)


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


class PlainCalls:
    """The tensors keep their modules' names, and Lockstep pairs them by value."""

    headless: frozenset[Any] = frozenset()

    def __init__(self, model: Any, dump: Dump) -> None:
        self.model, self.dump = model, dump
        dump.meta["backend"] = "PyTorch"

    def tap_every_module(self, undo: ExitStack, is_in_step: Callable[[], bool]) -> None:
        def keep(name: str, tensor: Any) -> None:
            if is_in_step():
                self.keep_of_layer(name, tensor)

        tap_modules(self.model, keep, undo)

    def keep_of_layer(self, name: str, tensor: Any) -> None:
        self.dump.keep(name, as_array(tensor))

    def start(self, given: dict[str, Any]) -> None:
        tokens = next((one for one in given.values() if isinstance(one, torch.Tensor)), None)
        if tokens is None or tokens.is_floating_point() or tokens.numel() not in tokens.shape:
            raise ValueError(
                "lockstep.record needs a model whose first input is one sequence's ids"
            )
        position, rows = _named_in(given, _POSITIONS), tokens.numel()
        if position is not None:
            cached = int(torch.as_tensor(position).flatten()[0])
        else:
            goes_on = rows == 1 or _named_in(given, _CACHES) is not None
            cached = self.dump.lengths.get(0, 0) if goes_on else 0
        self.dump.start_step(as_array(tokens).ravel(), [Request(0, cached, rows)])

    def finish(self, _result: Any) -> None:
        pass


class TransformersCalls:
    """The tensors get the names of the sites: a built-in family's, or else the modules'."""

    def __init__(self, model: Any, dump: Dump) -> None:
        self.model, self.dump = model, dump
        self.is_in_step: Callable[[], bool] = lambda: True
        self.is_family = False
        head = model.get_output_embeddings()
        self.head = next((path for path, one in model.named_modules() if one is head), "")
        self.watcher = ModuleWatcher(model, self.keep)
        # The caller may also run the model without its head.
        self.headless = {model.base_model, self.watcher.decoder} - {model}
        self.cache_counts = True
        # Of the sites that every step so far has had, and of this step's.
        self.widths: dict[str, int] = {}
        self.step_widths: dict[str, int] = {}
        eager = model.config.get_text_config()._attn_implementation == "eager"
        dump.meta |= {
            "backend": "transformers",
            "numerics": {"attention": "eager" if eager else "fused"},
        }

    def tap_every_module(self, undo: ExitStack, is_in_step: Callable[[], bool]) -> None:
        self.is_in_step = is_in_step
        self.is_family = family_sites.covers(self.model)
        if self.is_family:
            family_sites.FamilyWatcher(self.model, self.keep).attach(undo)
        self.watcher.attach(undo, every_module=not self.is_family)

    def keep_of_layer(self, name: str, tensor: Any) -> None:
        if name.endswith(OF_EVERY_MODEL):
            self._keep_by_row(name, tensor, True)

    def keep(self, site: str, layer: int | None, module: str | None, tensor: Any) -> Any:
        skip = self.dump.skip
        if site in (*skip, "logits") or module in (*skip, self.head) or not self.is_in_step():
            return tensor
        name = site if layer is None else f"layers.{layer}.{site}"
        if not self.is_family:
            self._keep_by_row(name, tensor, site in OF_EVERY_MODEL)
        elif site in ("attn_scores", "attn_probs"):
            # A sliding cache has dropped the oldest keys, but columns are positions.
            dropped = max(0, self.dump.lengths[0] - tensor.shape[-1])
            self.dump.save(name, as_array(torch.nn.functional.pad(tensor[0], (dropped, 0))))
        else:
            self.dump.save(name, as_array(tensor[0]))
        return tensor

    def _keep_by_row(self, name: str, values: Any, is_needed: bool) -> None:
        """As [rows, width], if it is clear which axis holds the rows."""
        rows = self.dump.rows
        axes = [axis for axis, size in enumerate(values.shape) if size == rows]
        is_clear = len(axes) == 1 or (axes and (rows == 1 or is_needed))
        if not is_clear or values.is_complex() or values.numel() == 0:
            return
        values = values.movedim(axes[0], 0).reshape(rows, -1)
        if self.dump.step == 0 or self.widths.get(name) == values.shape[1]:
            self.step_widths[name] = values.shape[1]
            self.dump.save(name, as_array(values if values.is_floating_point() else values.float()))

    def start(self, given: dict[str, Any]) -> None:
        if given.get("pixel_values") is not None or given.get("mm_encoder_outputs"):
            raise ValueError("lockstep.record takes only text, not images")
        tokens, mask = given.get("input_ids"), given.get("attention_mask")
        is_padded = mask is not None and getattr(mask, "ndim", 0) == 2 and not mask.all()
        if tokens is None or len(tokens) != 1 or is_padded:
            raise ValueError("lockstep.record needs input_ids of one sequence, without padding")
        rows, positions = tokens.shape[1], given.get("position_ids")
        self.dump.start_step(
            as_array(tokens[0]),
            [Request(0, self._tokens_before(_named_in(given, _CACHES)), rows)],
            None if positions is None else as_array(positions.reshape(-1, rows)[0]),
        )
        self.step_widths = {}
        self.watcher.start_again()

    def _tokens_before(self, cache: Any) -> int:
        if cache is None:
            return 0
        cached = _tokens_in(cache) if self.cache_counts else None
        if cached is None:
            return 0 if _is_unused(cache) else self.dump.lengths.get(0, 0)
        return cached

    def finish(self, result: Any) -> None:
        if self.is_family:
            return
        if (cache := _named_in(result, _CACHES)) is not None:
            self.cache_counts = _tokens_in(cache) == self.dump.lengths[0]
        # A module that only some steps call, or that also sees the cached rows, is no site.
        for name in self.widths.keys() - self.step_widths.keys():
            for step in range(self.dump.step):
                self.dump.file_of(name, step).unlink(missing_ok=True)
        self.widths = self.step_widths
        self.dump.meta["sites"] = " ".join([*self.widths, "logits"])
