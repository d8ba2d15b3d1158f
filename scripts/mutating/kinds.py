"""Tells what kind of expression a place is."""

import ast
import re
from typing import Any

from scripts.mutating.places import Place

_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div
_PRODUCTS = ("linear", "addmm", "matmul")
_OTHER_OPS = ("softmax", "layer_norm", "conv1d", "pow", "mean", "sum", "rotate_half", "repeat_kv")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
OTHER_FUNCTIONS = {
    "activation": (*ACTIVATIONS, "sigmoid", "tanh"),
    "silu": ("gelu", "relu", "sigmoid", "tanh"),
    "sigmoid": ("silu", "tanh", "relu"),
    "tanh": ("sigmoid", "erf", "relu"),
    "softplus": ("relu", "exp", "silu"),
    "exp": ("exp2", "sigmoid", "softplus"),
    "rsqrt": ("sqrt", "reciprocal"),
}


def is_arithmetic(place: Place) -> bool:
    return place.is_tensor and isinstance(getattr(place.node, "op", None), _ARITHMETIC)


def is_sum(node: Any) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add | ast.Sub)


def is_product(place: Place) -> bool:
    is_infix = isinstance(getattr(place.node, "op", None), ast.MatMult)
    return place.is_tensor and (is_infix or place.callee in _PRODUCTS)


def is_op(place: Place) -> bool:
    is_named = place.is_tensor and place.callee in (*OTHER_FUNCTIONS, *_OTHER_OPS)
    return is_named or is_arithmetic(place) or is_product(place)


def is_activation_function(place: Place) -> bool:
    is_in_one = "activation" in place.source.code.co_filename.rpartition("/")[2]
    return is_in_one and place.is_tensor and isinstance(place.parent, ast.Return)


def is_projection(place: Place) -> bool:
    return place.function in ("Linear.forward", "Conv1D.forward")


def is_epsilon(place: Place) -> bool:
    return isinstance(place.value, float) and 0 < place.value < 1e-3


def is_in_attention(place: Place) -> bool:
    return place.function == "eager_attention_forward"


def touches_keys(place: Place) -> bool:
    """It is keys or values, or has an axis along them."""
    if is_in_attention(place):
        return place.text != "query"
    is_named = re.search(r"\b(key|value|k|kv)(_\w+)?\b", place.text) and "top_k" not in place.text
    return bool(is_named or place.function == "repeat_kv" or re.search("[kv]_proj", place.owner))


def comes_straight_from(place: Place, other: Any) -> bool:
    """The variable was last assigned by a statement that took this tensor."""
    assignments = [
        node
        for node in place.source.nodes
        if isinstance(node, ast.Assign)
        and node.value in place.neighbours
        and (node.end_lineno or 0) < place.node.lineno
        and re.search(rf"\b{place.text}\b", ast.unparse(node.targets[0]))
    ]
    latest = max(assignments, key=lambda node: node.lineno, default=None)
    taken = place.neighbours[latest.value].within() if latest else ()
    return any(one.value is other for one in taken)
