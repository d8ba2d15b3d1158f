"""The sites of any transformers model: what its modules give, and what those with weights take.

The recorder and the describer both find them with this, and so name them alike.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

# Takes a site's name, layer and module, and its values. What it returns is used in their place.
Tap = Callable[[str, int | None, str | None, Any], Any]

OF_EVERY_MODEL = ("embed", "layer_out", "final_norm", "logits")
# Names that mean something else in a trace.
FILES_OF_A_STEP = "tokens positions sequences rewind fork quantize sampled sampled.scores".split()
_RESERVED = (*OF_EVERY_MODEL, *FILES_OF_A_STEP, "attn_scores", "attn_probs", "steps", "drift")
_HOLDERS = ("base_layer", "original_module", "_packed_params", "qweight")
_NOT_TEXT = re.compile("vision|visual|audio|image|speech")


def numbered(name: str, index: int) -> str:
    """The site of one of the inputs or outputs of a module that takes no tokens."""
    return f"{name}{index or ''}"


def wraps_a_weight(module: Any) -> bool:
    """As an adapter's or a quantised module does. Those inside it are no part of the model."""
    return any(hasattr(module, name) for name in _HOLDERS)


def has_weights(module: Any) -> bool:
    return next(module.parameters(recurse=False), None) is not None or wraps_a_weight(module)


def layers_of(model: Any) -> tuple[str, list[Any]]:
    """The list of modules that holds most of the language model, and its path."""
    import torch

    sizes = {
        path: sum(one.numel() for one in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        and not _NOT_TEXT.search(path)
        and any(next(one.children(), None) is not None for one in module)
    }
    path = max(sizes, key=lambda path: sizes[path], default="")
    return path, list(model.get_submodule(path)) if sizes else []


class ModuleWatcher:
    def __init__(self, model: Any, tap: Tap) -> None:
        from torch.utils.weak import WeakIdKeyDictionary

        self.model, self.tap = model, tap
        self.layers_path, self.layers = layers_of(model)
        self.decoder_path = self.layers_path.rpartition(".")[0]
        self.decoder = model.get_submodule(self.decoder_path)
        self.layer: int | None = None
        self.calls: Counter[tuple[str, int | None]] = Counter()
        self.seen = WeakIdKeyDictionary()

    def attach(self, undo: ExitStack, every_module: bool = True) -> None:
        keep = undo.enter_context
        for index, layer in enumerate(self.layers):
            keep(layer.register_forward_pre_hook(partial(self._enter, index), with_kwargs=True))
            keep(layer.register_forward_hook(partial(self._leave, index)))
        # Experts see their rows in an order of their own.
        closed = tuple(
            f"{path}."
            for path, one in self.model.named_modules()
            if hasattr(one, "_apply_gate") or wraps_a_weight(one)
        )
        for path, module in self.model.named_modules() if every_module else ():
            is_outer = f"{self.decoder_path}.".startswith(f"{path}.") or not path
            if is_outer or module in self.layers or path.startswith(closed):
                continue
            if has_weights(module):
                keep(module.register_forward_pre_hook(partial(self._take_input, path)))
            keep(module.register_forward_hook(partial(self._take_result, path), with_kwargs=True))
        if self.decoder is not self.model:
            keep(self.decoder.register_forward_hook(self._take_final_norm))
        keep(self.model.register_forward_hook(self._take_logits))

    def start_again(self) -> None:
        self.calls.clear()
        self.layer = None

    def _name_of(self, path: str) -> str:
        name = re.sub(rf"^{re.escape(self.layers_path)}\.\d+\.", "", path)
        name = name.removeprefix(f"{self.decoder_path}.") if name == path else name
        return f"{name}.out" if name in _RESERVED else name

    def _numbered(self, name: str) -> str:
        earlier = self.calls[name, self.layer]
        self.calls[name, self.layer] += 1
        return f"{name}.call{earlier}" if earlier else name

    def _tapped(self, name: str, module: str | None, value: Any) -> Any:
        if not hasattr(value, "is_floating_point"):
            return value
        result = self.tap(name, self.layer, module, value)
        self.seen[value] = self.seen[result] = True
        return result

    def _first_tapped(self, name: str, module: str | None, result: Any) -> Any:
        if isinstance(result, dict):  # transformers' outputs are
            key = name if name in result else next(iter(result))
            result[key] = self._tapped(name, module, result[key])
            return result
        if type(result) in (tuple, list):
            return type(result)([self._tapped(name, module, result[0]), *result[1:]])
        return self._tapped(name, module, result)

    def _enter(self, index: int, _: Any, arguments: Any, named: dict[str, Any]) -> Any:
        if not self.calls["embed", None]:
            self.calls["embed", None] = 1
            if arguments:
                arguments = self._first_tapped("embed", None, arguments)
            elif "hidden_states" in named:
                named["hidden_states"] = self._tapped("embed", None, named["hidden_states"])
        self.layer = index
        return arguments, named

    def _leave(self, index: int, _: Any, _arguments: Any, result: Any) -> Any:
        name = self._numbered("layer_out")
        result = self._first_tapped(name, f"{self.layers_path}.{index}", result)
        self.layer = None
        return result

    def _take_input(self, path: str, _: Any, arguments: Any) -> Any:
        name = self._numbered(f"{self._name_of(path)}.in")
        if not arguments or not hasattr(arguments[0], "is_floating_point"):
            return None
        if arguments[0] in self.seen or not arguments[0].is_floating_point():
            return None
        return self._first_tapped(name, None, arguments)

    def _take_result(self, path: str, _: Any, arguments: Any, named: Any, result: Any) -> Any:
        # A module that serves several kinds of layer is told which, and in no fixed order.
        kinds = [one for one in (*arguments, *named.values()) if isinstance(one, str)]
        name = self._numbered(".".join([self._name_of(path), *kinds]))
        if type(result) is not tuple:
            return self._tapped(name, path, result)
        return tuple(
            self._tapped(f"{name}.out{index}" if index else name, path, one)
            for index, one in enumerate(result)
        )

    def _take_final_norm(self, _: Any, _arguments: Any, result: Any) -> Any:
        return self._first_tapped(self._numbered("final_norm"), self.decoder_path, result)

    def _take_logits(self, _: Any, _arguments: Any, result: Any) -> Any:
        return self._first_tapped("logits", None, result)
