"""Finds the expressions that run inside each layer, and what their values are like."""

import ast
import gc
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from scripts.mutating import runs
from scripts.mutating.source import Source, expression, following, source_of, with_global

# transformers' models, and the modules of PyTorch that they are made of.
_FILES = re.compile(
    r"transformers/(models/.*/modeling_.*|activations|pytorch_utils)\.py"
    r"|torch/nn/modules/(linear|normalization|activation)\.py"
)
_WATCHED = ast.Name | ast.Attribute | ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript
_SEQUENCES = 3  # so that their axis is not taken for that of the heads


@dataclass(eq=False)
class Place:
    """An expression, as it runs within one module of one layer."""

    source: Source
    node: Any
    layer: int
    owner: str
    value: Any  # the first that it had
    variables: dict[str, Any]  # the function's, at that time
    neighbours: dict[ast.AST, "Place"]
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by a step's rows

    @property
    def text(self) -> str:
        return ast.unparse(self.node)

    @property
    def function(self) -> str:
        return self.source.function.__qualname__

    @property
    def parent(self) -> Any:
        return self.source.parents[self.node]

    @property
    def callee(self) -> str:
        """The last part of its name; empty if this is no call."""
        function = getattr(self.node, "func", None)
        return str(getattr(function, "attr", getattr(function, "id", "")))

    @property
    def called_module(self) -> Any:
        function = self.neighbours.get(getattr(self.node, "func", ast.Pass()))
        is_module = function and isinstance(function.value, torch.nn.Module)
        return function.value if function and is_module else None

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, torch.Tensor) and self.value.is_floating_point()

    @property
    def is_activation(self) -> bool:
        if not self.is_tensor or self.value.ndim < 2:
            return False
        return self.has_sequences or len(set(self.shapes.values())) > 1

    @property
    def has_sequences(self) -> bool:
        """If so they are along the first axis, alone or merged with the rows."""
        return bool(self.shapes) and all(
            shape[0] in (_SEQUENCES, _SEQUENCES * rows) for rows, shape in self.shapes.items()
        )

    @property
    def row_axis(self) -> int | None:
        if len(self.shapes) < 2:
            return None
        for axis in range(1, min(map(len, self.shapes.values()))):
            if all(shape[axis] == rows for rows, shape in self.shapes.items()):
                return axis
        return None

    @property
    def head_axis(self) -> int | None:
        if not self.has_sequences or self.value.ndim != 4:
            return None
        return next((axis for axis in (1, 2) if self.value.shape[axis] in (2, 4, 8)), None)

    def within(self) -> Iterator["Place"]:
        return (self.neighbours[node] for node in ast.walk(self.node) if node in self.neighbours)

    def operands(self) -> list["Place"]:
        """Of arithmetic or a call. A method's first is its tensor."""
        node = self.node
        if isinstance(node, ast.BinOp):
            nodes = [node.left, node.right]
        elif isinstance(node, ast.Call):
            receiver = self.neighbours.get(getattr(node.func, "value", node.func))
            nodes = [receiver.node] if receiver and receiver.is_tensor else []
            nodes += [*node.args, *(keyword.value for keyword in node.keywords)]
        else:
            nodes = []
        return [self.neighbours[one] for one in nodes if one in self.neighbours]


def _functions_in_layers(model: Any) -> list[FunctionType]:
    codes: dict[CodeType, None] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            codes[frame.f_code] = None

    with following(model, lambda owner: sys.setprofile(note if owner else None)):
        try:
            runs.logits_of(model)
        finally:
            sys.setprofile(None)
    functions = {id(one.__code__): one for one in gc.get_objects() if type(one) is FunctionType}
    return [
        functions[id(code)]
        for code in codes
        if _FILES.search(code.co_filename) and code.co_name.isidentifier() and not code.co_freevars
    ]


def _is_watched(node: Any) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return isinstance(node, _WATCHED) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _watching(which: int, index: int, node: ast.expr) -> ast.expr:
    return ast.Call(expression("watch"), [ast.Constant(which), ast.Constant(index), node], [])


class _Watcher:
    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.owner: tuple[int, str] | None = None
        self.rows = 0
        self.places: dict[tuple[int, str, int], dict[ast.AST, Place]] = {}

    def start_step(self, _model: Any, arguments: Any) -> None:
        self.rows = arguments[0].shape[1]

    def __call__(self, which: int, index: int, value: Any) -> Any:
        if self.owner:
            source = self.sources[which]
            node, places = source.nodes[index], self.places.setdefault((*self.owner, which), {})
            if node not in places:
                variables = dict(sys._getframe(1).f_locals)
                places[node] = Place(source, node, *self.owner, value, variables, places)
            if isinstance(value, torch.Tensor) and value.ndim:
                places[node].shapes.setdefault(self.rows, tuple(value.shape))
        return value


def places_in(model: Any) -> list[Place]:
    sources = [source_of(function) for function in _functions_in_layers(model)]
    watcher = _Watcher(sources)
    with ExitStack() as undo:
        for which, source in enumerate(sources):
            watched = filter(_is_watched, source.nodes)
            undo.enter_context(with_global(source.function, "watch", watcher))
            source.function.__code__ = source.compiled(
                {node: partial(_watching, which, source.indices[node]) for node in watched}
            )
        undo.enter_context(following(model, partial(setattr, watcher, "owner")))
        undo.enter_context(model.register_forward_pre_hook(watcher.start_step))
        runs.logits_of(model, _SEQUENCES)
    return [place for places in watcher.places.values() for place in places.values()]
