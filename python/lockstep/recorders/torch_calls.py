"""How a PyTorch model is called, and what its tensors are named: transformers' way, or another."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from lockstep import family_sites
from lockstep.batch import Batch
from lockstep.dump import Dump
from lockstep.module_sites import OF_EVERY_MODEL, ModuleWatcher
from lockstep.patching import wrapped
from lockstep.recorders.torch_inputs import CACHES, unmodelled_inputs
from lockstep.recorders.torch_ranks import PartialSums
from lockstep.recorders.torch_sampling import SamplingWatcher
from lockstep.recorders.torch_taps import as_array, tap_modules, tensors_among
from lockstep.recorders.whole_calls import start_call, takes_whole_tensors

_POSITIONS = ("position_ids", "positions", "input_pos", "start_pos", "pos")

# By a cache's method: the lines that it then holds, from those before and the method's argument.
_MOVES_OF_LINES: dict[str, Callable[[Any, Any], Any]] = {
    "reorder_cache": lambda lines, chosen: lines[torch.as_tensor(chosen).cpu()],
    "batch_select_indices": lambda lines, chosen: lines[torch.as_tensor(chosen).cpu()],
    "batch_repeat_interleave": lambda lines, times: lines.repeat_interleave(times),
}


def _named_in(values: Any, names: tuple[str, ...]) -> Any:
    found = (values.get(name) for name in names) if isinstance(values, dict) else ()
    return next((one for one in found if one is not None), None)


def _is_packed(positions: Any) -> bool:
    return bool(positions[0] == 0 and np.count_nonzero(positions == 0) > 1)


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


def about_transformers(model: Any) -> dict[str, Any]:
    """The engine is named as a graph's maker is, so that Lockstep sees if they are the same."""
    import transformers

    is_own = type(model).__module__.startswith("transformers_modules")
    is_eager = model.config.get_text_config()._attn_implementation == "eager"
    return {
        "backend": "transformers",
        "engine": f"transformers {transformers.__version__}"
        + ", with the folder's own code" * is_own,
        "numerics": {"attention": "eager" if is_eager else "fused"},
    }


class PlainCalls:
    """The tensors keep their modules' names, and Lockstep pairs them by value."""

    headless: frozenset[Any] = frozenset()
    is_whole = False  # the latest call took no tokens

    def __init__(self, model: Any, dump: Dump, undo: ExitStack) -> None:
        self.model, self.dump, self.batch = model, dump, Batch(dump, undo)
        dump.meta |= {"backend": "PyTorch", "engine": f"PyTorch {torch.__version__}"}

    def tap_every_module(self, undo: ExitStack, is_in_step: Callable[[], bool]) -> None:
        def keep(name: str, tensor: Any) -> None:
            if is_in_step():
                self.keep_of_layer(name, tensor)

        tap_modules(self.model, keep, undo)

    def keep_of_layer(self, name: str, tensor: Any) -> None:
        (self.dump if self.is_whole else self.batch).keep(name, as_array(tensor))

    def start(self, given: dict[str, Any]) -> None:
        tensors = tensors_among(given)
        self.is_whole = (
            not tensors
            or tensors[0].is_floating_point()
            or tensors[0].is_complex()
            or tensors[0].ndim > 2
            or takes_whole_tensors(self.dump)
        )
        if self.is_whole:
            return start_call(self.dump, map(as_array, tensors))
        tokens = tensors[0]
        ids = as_array(tokens)
        is_column = ids.ndim == 2 and ids.shape[1] == 1 and len(self.batch.keys) != len(ids)
        ids = ids.reshape(1, -1) if ids.ndim < 2 or is_column else ids
        position, cache = _named_in(given, _POSITIONS), _named_in(given, CACHES)
        cached = None if ids.shape[1] == 1 or cache is not None else 0
        if position is not None:
            cached = int(torch.as_tensor(position).flatten()[0])
        self.batch.start_step(ids, self.batch.switch_to(cache, cached))

    def finish(self, _result: Any) -> None:
        pass


class TransformersCalls:
    """The tensors get the names of the sites: a built-in family's, or else the modules'."""

    is_whole = False

    def __init__(self, model: Any, dump: Dump, undo: ExitStack) -> None:
        self.model, self.dump, self.undo = model, dump, undo
        self.batch, self.partial_sums = Batch(dump, undo), PartialSums(dump, undo)
        self.sampling = SamplingWatcher(model, self.batch)
        self.sampling.attach(undo)
        self.followed: set[type] = set()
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
        part = self.partial_sums.part_of(tensor)
        if part is not None and site != "embed":
            self.keep(f"{site}.partial", layer, None, part)
        if not self.is_family:
            self._keep_by_row(name, tensor, site in OF_EVERY_MODEL)
        elif site not in ("attn_scores", "attn_probs"):
            self.dump.save(name, as_array(tensor)[self.batch.is_real])
        elif self.batch.is_plain and self.batch.lines.fed == self.dump.lengths[self.batch.keys[0]]:
            # A sliding cache has dropped the oldest keys, but columns are positions.
            dropped = max(0, self.batch.lines.fed - tensor.shape[-1])
            self.dump.save(name, as_array(torch.nn.functional.pad(tensor[0], (dropped, 0))))
        return tensor

    def _keep_by_row(self, name: str, values: Any, is_needed: bool) -> None:
        """As [rows, width], if it is clear which axis holds the rows."""
        rows = self.dump.rows
        if not self.batch.is_plain:
            is_clear = is_needed or values.shape[1:].count(self.batch.is_real.shape[1]) < 2
            found = None if values.is_complex() else self.batch.rows_of(name, as_array(values))
            if found is None or not (is_clear or self.batch.is_real.shape[1] == 1):
                return
            values, is_needed = torch.from_numpy(found), True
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
            raise ValueError(
                "lockstep.record began with text alone; record calls with images apart"
            )
        ids, cache = self._ids_in(given), _named_in(given, CACHES)
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        has_padding_mask = getattr(mask, "ndim", 0) == 2
        if mask is not None and not has_padding_mask and len(ids) > 1:
            raise ValueError("lockstep.record needs a batch's attention_mask as [batch, tokens]")
        if positions is not None:  # those for images have more axes before these
            positions = as_array(positions.reshape(-1, *positions.shape[-2:])[0])
        cached = self.batch.switch_to(cache, self._tokens_before(cache))
        if others := sorted(unmodelled_inputs(self.model, given, cached)):
            self.dump.meta.setdefault("unmodelled", " and ".join(others))
        is_alone = len(ids) == 1 and mask is None and cached == 0
        if is_alone and positions is not None and _is_packed(positions.ravel()):
            self.batch.start_packed_step(ids[0], positions.ravel())
        else:
            self.batch.start_step(
                ids, cached, as_array(mask) if has_padding_mask else None, positions
            )
        self.sampling.note_step(cached)
        self._follow(cache)
        self.step_widths = {}
        self.watcher.start_again()

    def _ids_in(self, given: dict[str, Any]) -> Any:
        if given.get("input_ids") is not None:
            return as_array(given["input_ids"])
        if given.get("inputs_embeds") is None:
            raise ValueError("lockstep.record needs input_ids or inputs_embeds")
        self.dump.meta["inputs"] = "embeddings"
        self.dump.meta.setdefault("embedded_steps", []).append(self.dump.step + 1)
        return np.zeros(given["inputs_embeds"].shape[:2], np.int32)

    def _follow(self, cache: Any) -> None:
        """Beam search reorders a cache's lines, and a server drops or repeats them."""
        self.batch.caches.follow(cache, self.batch.lines)
        if (kind := type(cache)) not in self.followed:
            self.followed.add(kind)
            # On the class, so that a copy of the cache takes nothing of this with it.
            for method in filter(partial(hasattr, cache), _MOVES_OF_LINES):
                self.undo.enter_context(wrapped(kind, method, partial(self._move_lines, method)))

    def _move_lines(self, method: str, move: Any, cache: Any, argument: Any) -> Any:
        if (lines := self.batch.caches.lines_of(cache)) is not None:
            lines.sources = _MOVES_OF_LINES[method](torch.tensor(lines.held), argument).tolist()
        return move(cache, argument)

    def _tokens_before(self, cache: Any) -> int | None:
        """None if the cache has some, and does not count them."""
        cached = _tokens_in(cache) if self.cache_counts else None
        return 0 if cache is None or (cached is None and _is_unused(cache)) else cached

    def finish(self, result: Any) -> None:
        self._follow(cache := _named_in(result, CACHES))
        if self.is_family:
            return
        if cache is not None:
            self.cache_counts = _tokens_in(cache) == self.batch.lines.fed
        # A module that only some steps call, or that also sees the cached rows, is no site.
        for name in self.widths.keys() - self.step_widths.keys():
            for step in range(self.dump.step):
                self.dump.file_of(name, step).unlink(missing_ok=True)
        self.widths = self.step_widths
        self.dump.meta["sites"] = " ".join([*self.widths, "logits"])
