"""Makes each request's call on the tape, and pairs the nodes with the dump's files by name."""

import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from lockstep.calls.padding import mask_of_padding
from lockstep.calls.pooling import FINAL, POOLED, embeddings_of
from lockstep.calls.requests import Request, joined
from lockstep.calls.tape import CallsTape
from lockstep.describing.source import Source, config_of
from lockstep.describing.views import CannotDescribe
from lockstep.formulas.cutting import Cutter
from lockstep.formulas.graph import WholeGraph, head_width_of
from lockstep.path_sites import PathWatcher, Tapped, outputs_of

# By a word in an input's name: what its first axis counts, and what a tower's rows are.
_MEDIA = {
    "pixel": ("image", "patch"),
    "input_features": ("clip", "frame"),
    "input_values": ("clip", "frame"),
}
_TEXT = ("sequence", "token")


def _class_named(name: str | None, config: Any, folder: Path, trusted: bool) -> Any:
    name = name or next(iter(config.architectures or ()), None)
    own = [one for one in getattr(config, "auto_map", {}).values() if str(one).endswith(f".{name}")]
    if own and trusted:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(own[0], folder)
    kind = getattr(transformers, name, None) if name else transformers.MODEL_MAPPING[type(config)]
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CannotDescribe(
            f"transformers has no model class {name}"
            + "; --trust-remote-code runs the folder's own" * bool(own)
        )
    return kind


def _path_of(node: dict[str, Any]) -> str:
    return f"layers.{node['layer']}.{node['site']}" if "layer" in node else str(node["site"])


class _Call:
    """One request, on the tape."""

    def __init__(self, model: Any, cutter: Cutter, request: Request, suffix: str) -> None:
        self.model, self.cutter, self.request, self.suffix = model, cutter, request, suffix
        self.nodes = cutter.graph.nodes
        self.watcher = PathWatcher(model, self._tap)
        self.names = request.names()
        self.taken: dict[str, dict[str, Any]] = {}  # by the name of a file: its node
        self.modules: dict[str, str] = {}  # by the name of a file
        self.inputs: dict[str, Any] = {}
        self.tensors: dict[str, Any] = {}  # those inputs, on the tape
        self.padding: dict[str, Any] = {}  # by the path of a site

    def _site(self, site: dict[str, Any]) -> dict[str, Any]:
        return site | {"site": site["site"] + self.suffix}

    def _tap(self, tapped: Tapped) -> Any:
        if not tapped.is_new and tapped.name not in self.names:
            return tapped.tensor
        self.modules[tapped.name] = tapped.module
        return self._cut(tapped.name, self.watcher.site_of(tapped), tapped.tensor)

    def _cut(self, name: str, site: dict[str, Any], tensor: Any) -> Any:
        """Its rows of padding are the engine's own, which an input of the same values brings."""
        view = self.cutter.tape.view(self.cutter.tape.without_values(tensor))
        mask = name in self.names and mask_of_padding(view, self.nodes, self.inputs)
        if mask and (values := joined(self.request.pieces_of(name), view.shape)) is not None:
            given = {"site": f"{site['site']}.padding", "layer": site.get("layer")}
            padding = self.cutter.take_input(self._site(given), tensor)
            self.padding[_path_of(self.nodes[-1])] = values
            tensor = torch.where(self.tensors[mask][..., None] != 0, tensor, padding)
            site = site | {"head_width": head_width_of(view)}
        tensor = self.cutter.cut(self._site(site), tensor)
        self.taken[name] = self.nodes[-1]
        return tensor

    def _input(self, name: str) -> Any:
        is_of_the_decoder = name.startswith("decoder_") or not self.model.config.is_encoder_decoder
        values = self.inputs[name] = self.request.input_named(name, is_of_the_decoder)
        if name == "pixel_values" and values.ndim == 4 and self._takes("pixel_attention_mask"):
            values = self.inputs[name] = values[None]  # such a model has several for each text
        with torch._C._DisableTorchDispatch():
            real = torch.from_numpy(np.array(values))
            like = real.to("meta", torch.bfloat16 if real.is_floating_point() else real.dtype)
        tensor = self.tensors[name] = self.cutter.take_input(self._site({"site": name}), like)
        self.cutter.tape.known[self.cutter.tape.view(tensor).buffer] = real
        self.taken[name] = self.nodes[-1]
        return self.watcher.note_seen(tensor)

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.model.forward).parameters

    def _marks_of_images(self) -> dict[str, Any]:
        """The processor tells some models which tokens are an image's. Another engine finds that
        out itself, and is held to it."""
        config, ids = self.model.config, self.inputs.get("input_ids")
        name = "token_type_ids" if hasattr(config, "mm_tokens_per_image") else "mm_token_type_ids"
        is_told = self.request.most_calls() or name in self.inputs
        if is_told or ids is None or not self._takes(name) or "pixel_values" not in self.inputs:
            return {}
        return {name: (self.tensors["input_ids"] == config.image_token_id).long()}

    def _entry(self) -> Any:
        """The function that the request amounts to a call of."""
        names = {step.call.get("function", "forward") for step in self.request.steps}
        name = "forward" if "forward" in names else names.pop()
        if name == "encoder":
            return self.model.get_encoder()
        if name != "forward" and not (name.startswith("get_") and name.endswith("_features")):
            raise CannotDescribe(f"a call's function cannot be '{name}'")
        return (
            self.model
            if name == "forward"
            else getattr(self.model, name, None) or getattr(self.model.base_model, name)
        )

    def run(self, folder: Path) -> None:
        steps = self.request.decoding_steps()
        if len({"logits" in step.files for step in steps}) > 1:
            raise CannotDescribe("a step lacks the logits, which other steps hold")
        entry = self._entry()
        parameters = inspect.signature(getattr(entry, "forward", entry)).parameters
        listed = [name for step in self.request.steps for name in step.call.get("inputs", ())]
        names = dict.fromkeys(listed or [name for name in self.names if name in parameters])
        arguments = self.request.settings() | {name: self._input(name) for name in names}
        if "encoder_outputs" in arguments:
            arguments["encoder_outputs"] = transformers.modeling_outputs.BaseModelOutput(
                arguments["encoder_outputs"]
            )
        arguments |= {"use_cache": False} if "use_cache" in parameters else {}
        with ExitStack() as undo, self.cutter.tape.running():
            rows = self.request.rows_of_logits()
            if rows and "logits_to_keep" in parameters:
                arguments["logits_to_keep"], rows = torch.tensor(rows), None
            self.watcher.attach(undo)
            outputs = outputs_of(entry(**arguments, **self._marks_of_images()))
            if rows:
                outputs["logits"] = outputs["logits"][:, rows]
            # The last node tells whether the run was judged to its end.
            for name in [name for name in outputs if name in self.names] or list(outputs)[:1]:
                outputs[name] = self._cut(name, {"site": name}, outputs[name])
            if {POOLED, FINAL} & {*self.names}:
                states, mask = outputs["last_hidden_state"], self.tensors.get("attention_mask")
                embeddings_of(folder, states, mask, self._cut_if_recorded)

    def _cut_if_recorded(self, name: str, tensor: Any) -> Any:
        return self._cut(name, {"site": name}, tensor) if name in self.names else tensor

    def arrays(self) -> dict[str, Any]:
        """By their sites' paths. A module is passed over if the engine calls it in another way."""
        found, most_calls = dict(self.padding), self.request.most_calls()
        for name, node in self.taken.items():
            module = self.modules.get(name)
            if name not in self.names or (
                module and module in most_calls and most_calls[module] != self.watcher.calls[module]
            ):
                continue
            shape = tuple(node["shape"])
            values = self.inputs.get(name)
            values = joined(self.request.pieces_of(name), shape) if values is None else values
            if values is None and module is None:
                shapes = [list(one.shape) for one in self.request.pieces_of(name)]
                raise CannotDescribe(
                    f"its {name} has shape {shapes[0]}, where the model gives {list(shape)}"
                )
            if values is not None:
                found[_path_of(node)] = values
        return found


def _name_axes(nodes: list[dict[str, Any]]) -> None:
    """A node's rows are tokens once any token goes into it, unless it is a tower's own."""
    kinds: list[tuple[str, str] | None] = []
    # Some processors give the patches of all images as the rows of one matrix.
    packed = {one["shape"][0] for one in nodes if "pixel" in one["site"] and len(one["shape"]) == 2}
    for node in nodes:
        if node["op"] == "input":
            is_float = node["dtype"] != "integer"
            media = (kind for word, kind in _MEDIA.items() if word in node["site"] and is_float)
            kinds.append(
                next(
                    media,
                    _TEXT if "input_ids" in node["site"] or "embeds" in node["site"] else None,
                )
            )
            continue
        sources = {kinds[index] for index in node["inputs"]} - {None}
        kinds.append(kind := _TEXT if len(sources) > 1 else next(iter(sources), None))
        # What a convolution gives has its channels first.
        is_by_row = not any(
            word in node.get("module", "").rpartition(".")[2]
            for word in ("conv", "patch_embedding")
        )
        if kind and is_by_row and len(node["shape"]) == 3:
            node["axes"] = [*kind, "column"]
        elif kind and len(node["shape"]) == 2 and node["shape"][0] in packed:
            node["axes"] = [kind[1], "column"]


def describe_requests(
    folder: Path, requests: list[Request], kind: str | None, trusted: bool, quantised: Any = None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The graph, the arrays of its sites, and those that have other names."""
    config = config_of(folder, trusted)
    source = Source(folder, _class_named(kind, config, folder, trusted), config, quantised)
    tape = CallsTape()
    model = source.load(tape)
    graph = WholeGraph(tape.weights)
    of_sites: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for index, request in enumerate(requests):
        suffix = f".request{index}" if index else ""
        call = _Call(model, Cutter(tape, graph), request, suffix)
        call.run(folder)
        of_sites |= call.arrays()
        if not request.most_calls():  # or they are the modules' names
            others |= {
                name + suffix: request.loose(name) for name in call.names if name not in call.taken
            }
    _name_axes(graph.nodes)
    content = graph.content() | {"context": 0, "parameters": []}
    if any(len(request.decoding_steps()) > 1 for request in requests):
        content["doubt"] = "the sampler"
    return source.graph_file(content), of_sites, others
