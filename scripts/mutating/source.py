"""Runs a function of transformers with some of its expressions replaced."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

from lockstep.module_sites import layers_of

Rewrite = Callable[[ast.expr], ast.expr]


class Source:
    def __init__(self, function: FunctionType) -> None:
        self.function, self.code = function, function.__code__
        self.text = textwrap.dedent(inspect.getsource(self.code))
        self.nodes = list(ast.walk(ast.parse(self.text)))
        self.indices = {node: index for index, node in enumerate(self.nodes)}
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def _rewritten(self, rewrites: Mapping[ast.AST, Rewrite]) -> list[Any]:
        """A copy of `nodes`, whose first is the whole tree."""
        nodes = list(ast.walk(ast.parse(self.text)))
        by_node = {nodes[self.indices[node]]: rewrite for node, rewrite in rewrites.items()}

        class Rewriter(ast.NodeTransformer):
            def visit(self, node: Any) -> Any:
                self.generic_visit(node)
                return by_node[node](node) if node in by_node else node

        ast.fix_missing_locations(Rewriter().visit(nodes[0]))
        return nodes

    def compiled(self, rewrites: Mapping[ast.AST, Rewrite]) -> CodeType:
        module = compile(self._rewritten(rewrites)[0], "<mutated>", "exec")
        codes = (one for one in module.co_consts if isinstance(one, CodeType))
        return next(one for one in codes if one.co_name == self.code.co_name)

    def text_of(self, node: ast.AST, rewrites: Mapping[ast.AST, Rewrite]) -> str:
        copy = self._rewritten(rewrites)[self.indices[node]]
        return ast.unparse(rewrites[node](copy) if node in rewrites else copy)

    def line_of(self, node: ast.AST, rewrites: Mapping[ast.AST, Rewrite]) -> str:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return self.text_of(node, rewrites).partition("\n")[0]


@cache
def source_of(function: FunctionType) -> Source:
    return Source(function)


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


@contextmanager
def with_global(function: FunctionType, name: str, value: Any) -> Iterator[None]:
    """It also puts the function's own code back."""
    code = function.__code__
    function.__globals__[name] = value
    try:
        yield
    finally:
        function.__code__ = code
        function.__globals__.pop(name, None)


@contextmanager
def following(model: Any, tell: Callable[[tuple[int, str] | None], None]) -> Iterator[None]:
    """Tells the layer and path of the innermost running module; None outside the layers."""
    running: list[tuple[int, str] | None] = [None]

    def enter(owner: tuple[int, str], *_: Any) -> None:
        running.append(owner)
        tell(owner)

    def leave(*_: Any) -> None:
        running.pop()
        tell(running[-1])

    with ExitStack() as undo:
        for index, layer in enumerate(layers_of(model)[1]):
            for path, module in layer.named_modules():
                undo.enter_context(module.register_forward_pre_hook(partial(enter, (index, path))))
                undo.enter_context(module.register_forward_hook(leave))
        yield
