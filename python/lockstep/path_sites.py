"""The sites of a model that is judged by whole tensors: what its modules give, and what those with
weights take. The recorder and the describers all find them with this, and so name them alike."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lockstep.module_sites import has_weights, wraps_a_weight

# Names that mean something else in a trace.
_RESERVED = re.compile(
    r"(attn|ffn|experts?|shared_expert)_\w+|[qkvo]_(proj|norm|rope)|(in|out)put\d*|.*\.rows|"
    r"embed|layer_out|final_norm|logits|tokens|positions|sequences|rewind|fork|quantize|sampled|"
    r"layers|rows|events|drift|steps"
)


@dataclass
class Tapped:
    module: str  # its path
    is_input: bool
    call: int  # how many calls of the module came before
    tensor: Any
    is_new: bool  # no earlier site has this very tensor

    @property
    def name(self) -> str:
        """Of its file in a dump."""
        return self.module + ".in" * self.is_input + (f".call{self.call}" if self.call else "")


def outputs_of(result: Any) -> dict[str, Any]:
    """The floats that a model of transformers returns, by name."""
    if not isinstance(result, dict):
        result = {"output": result[0] if isinstance(result, tuple | list) else result}
    named = dict(result) | getattr(result, "__dict__", {})
    if isinstance(parts := named.get("pooler_output"), list | tuple):  # one for each image
        import torch

        named["pooler_output"] = torch.cat([one.flatten(0, -2) for one in parts])
    return {
        name: one
        for name, one in named.items()
        if hasattr(one, "is_floating_point")
        and one.is_floating_point()
        and one.numel() > 0
        and "loss" not in name
        and not name.startswith("encoder_")
    }


def _version_of(tensor: Any) -> int:
    """It counts the changes in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


class PathWatcher:
    """What tap(Tapped) returns is used in place of the tensor."""

    def __init__(self, model: Any, tap: Callable[[Tapped], Any]) -> None:
        from torch.utils.weak import WeakIdKeyDictionary

        self.model, self.tap = model, tap
        self.calls: Counter[str] = Counter()  # by module
        self.seen = WeakIdKeyDictionary()

    def attach(self, undo: ExitStack) -> None:
        modules = dict(self.model.named_modules())
        # Experts see their rows in an order of their own, and a parametrisation makes a weight.
        closed = [
            f"{path}."
            for path, one in modules.items()
            if hasattr(one, "_apply_gate") or wraps_a_weight(one)
        ]
        for path, module in modules.items():
            if not path or path.startswith(tuple(closed)) or "parametrizations" in path.split("."):
                continue
            if has_weights(module):
                undo.enter_context(
                    module.register_forward_pre_hook(partial(self._take_input, path))
                )
            undo.enter_context(module.register_forward_hook(partial(self._take_result, path)))

    def _with_first_tapped(self, path: str, is_input: bool, values: Any) -> Any:
        if type(values) in (tuple, list) and values:
            return type(values)([self._with_first_tapped(path, is_input, values[0]), *values[1:]])
        if isinstance(values, dict) and values:  # transformers' outputs are
            key = next(iter(values))
            values[key] = self._with_first_tapped(path, is_input, values[key])
        # Of choices that tie an engine may make any, so integers are no sites.
        if (
            not hasattr(values, "is_floating_point")
            or not values.is_floating_point()
            or values.numel() == 0
        ):
            return values
        is_new = self.seen.get(values, -1) != _version_of(values)
        result = self.tap(Tapped(path, is_input, self.calls[path], values, is_new))
        self.note_seen(values)
        return self.note_seen(result)

    def note_seen(self, tensor: Any) -> Any:
        self.seen[tensor] = _version_of(tensor)
        return tensor

    def _take_input(self, path: str, _: Any, arguments: Any) -> Any:
        return self._with_first_tapped(path, True, arguments)

    def _take_result(self, path: str, _: Any, _arguments: Any, result: Any) -> Any:
        result = self._with_first_tapped(path, False, result)
        self.calls[path] += 1
        return result

    def site_of(self, tapped: Tapped) -> dict[str, Any]:
        """Its layer is its place in the outermost list of modules, which leaves the name."""
        import torch

        parts, layer = tapped.name.split("."), None
        for index, part in enumerate(tapped.module.split(".")):
            if (
                isinstance(self.model.get_submodule(".".join(parts[:index])), torch.nn.ModuleList)
                and part.isdecimal()
            ):
                layer = int(parts.pop(index))
                break
        name = re.sub(r"[^\w.-]", "_", ".".join(parts), flags=re.ASCII)[-180:] or "layer"
        name += ".out" * bool(_RESERVED.fullmatch(name))
        name = (
            "module." * bool(re.match(r"(layers\.)?\d+\.", name)) + name
        )  # or it is taken for a layer
        return {"site": name, "layer": layer, "module": None if tapped.is_input else tapped.module}
