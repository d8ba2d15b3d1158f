"""The changes that a layer's source offers, by kind, each with the causes that are true of it."""

import ast
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.module_sites import layers_of
from scripts.mutating.places import Place
from scripts.mutating.runs import STEPS
from scripts.mutating.truth import Truth

_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_OTHER_FUNCTIONS = {
    "activation": (*_ACTIVATIONS, "sigmoid", "tanh"),
    "silu": ("gelu", "relu", "sigmoid", "tanh"),
    "sigmoid": ("silu", "tanh", "relu"),
    "tanh": ("sigmoid", "erf", "relu"),
    "softplus": ("relu", "exp", "silu"),
    "exp": ("exp2", "sigmoid", "softplus"),
    "rsqrt": ("sqrt", "reciprocal"),
}
# The same function in another spelling would only round differently.
_OWN_FUNCTIONS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_PRODUCTS = ("linear", "addmm", "matmul")
_OTHER_OPS = ("softmax", "layer_norm", "conv1d", "pow", "mean", "sum", "rotate_half", "repeat_kv")
_FACTORS = (0.5, 0.7, 0.9, 1.1, 1.4, 2.0)
_EPSILONS = (1e-3, 1e-2, 0.1, 1.0)
_SHARES = ((0.0, 0.25), (0.25, 0.5), (0.5, 1.0), (0.75, 1.0), (0.9375, 1.0))
_ROUNDINGS = (("int8", "row"), ("int8", "tensor"), ("fp8", "row"), ("fp8", "nothing"))
# What the sites of the built-in families call a module.
_SITES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm|attn_post_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


@dataclass
class Change:
    texts: dict[Place, str]  # in place of those expressions, all of one statement
    truth: Truth
    needs_two_sequences: bool = False

    @property
    def place(self) -> Place:
        return next(iter(self.texts))


def _truth(general: str, *others: str, **detail: Any) -> Truth:
    return Truth([general, *sorted(set(" ".join(others).split()) - {general})], **detail)


def _if(holds: object, causes: str) -> str:
    return causes if holds else ""


def _is_arithmetic(place: Place) -> bool:
    return place.is_tensor and isinstance(getattr(place.node, "op", None), _ARITHMETIC)


def _is_sum(node: Any) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add | ast.Sub)


def _is_product(place: Place) -> bool:
    is_infix = isinstance(getattr(place.node, "op", None), ast.MatMult)
    return place.is_tensor and (is_infix or place.callee in _PRODUCTS)


def _is_op(place: Place) -> bool:
    is_named = place.is_tensor and place.callee in (*_OTHER_FUNCTIONS, *_OTHER_OPS)
    return is_named or _is_arithmetic(place) or _is_product(place)


def _is_activation_function(place: Place) -> bool:
    is_in_one = "activation" in place.source.code.co_filename.rpartition("/")[2]
    return is_in_one and place.is_tensor and isinstance(place.parent, ast.Return)


def _is_projection(place: Place) -> bool:
    return place.function in ("Linear.forward", "Conv1D.forward")


def _is_epsilon(place: Place) -> bool:
    return isinstance(place.value, float) and 0 < place.value < 1e-3


def _is_in_attention(place: Place) -> bool:
    return place.function == "eager_attention_forward"


def _touches_keys(place: Place) -> bool:
    """It is keys or values, or has an axis along them."""
    if _is_in_attention(place):
        return place.text != "query"
    is_named = re.search(r"\b(key|value|k|kv)(_\w+)?\b", place.text) and "top_k" not in place.text
    return bool(is_named or place.function == "repeat_kv" or re.search("[kv]_proj", place.owner))


def _of_scalar(scalar: Place) -> str:
    """The listed faults that are another value of it."""
    scales_scores = scalar.text in ("scaling", "self.scaling") or (
        scalar.text == "softcap" and isinstance(getattr(scalar.parent, "op", None), ast.Div)
    )
    return " ".join(
        [
            _if(_is_epsilon(scalar), "norm-eps"),
            _if(scales_scores, "attn-scale"),
            _if("routed_scaling" in scalar.text, "routed-scale"),
        ]
    )


def _of_dropped(dropped: Place, is_term: bool) -> str:
    """What else it is to leave this operand out."""
    if not dropped.is_tensor:
        is_gain_offset = "Norm" in dropped.function and dropped.value == 1
        return f"wrong-constant {_of_scalar(dropped)} {_if(is_gain_offset, 'norm-gain-offset')}"
    has_factor = any(isinstance(one.value, float) for one in dropped.within())
    is_branch = re.search("expert|mlp|attn_output|_attention", dropped.text)
    return " ".join(
        [
            _if(is_term and dropped.is_activation, "not-written"),  # the term is zero
            _if(is_term and has_factor, "wrong-constant"),
            _if(is_term and is_branch, "partial-sum"),
            _if(is_term and "shared" in dropped.text, "shared-expert-dropped"),
            _if(is_term and dropped.text == "expert_output", "routed-scale"),
            _if(is_term and "bias" in dropped.text, "bias-dropped"),
            _if(is_term and "mask" in dropped.text, "mask-missing window-ignored wrong-keys"),
        ]
    )


def _comes_straight_from(place: Place, other: Any) -> bool:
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


class Offers:
    """Each public method gives one sort of change at every place of the layer that allows it."""

    def __init__(self, model: Any, places: list[Place], chance: random.Random) -> None:
        self.model, self.places, self.choose = model, places, chance.choice
        self.layer = places[0].layer
        self.layers_path, self.layers = layers_of(model)
        self.ops = [place for place in places if _is_op(place)]
        self.results = [op for op in self.ops if op.is_activation]
        takers = self.ops + [place for place in places if place.called_module is not None]
        self.inputs = [one for op in takers for one in op.operands() if one.is_activation]

    def scalars(self) -> Iterator[Change]:
        for place in self.places:
            taker = place.neighbours.get(place.parent)
            is_taken = taker and (_is_arithmetic(taker) or taker.callee == "layer_norm")
            if not (is_taken and isinstance(place.value, float) and place.value):
                continue
            factor = self.choose(_FACTORS)
            wrong = self.choose(_EPSILONS) if _is_epsilon(place) else place.value * factor
            may_be_folded = _is_sum(place.parent) and not _is_epsilon(place)
            constant = None if may_be_folded else [place.value, wrong]
            listed = _of_scalar(place)
            yield Change({place: repr(wrong)}, _truth("wrong-constant", listed, constant=constant))

    def signs(self) -> Iterator[Change]:
        for place in self.places:
            node = place.node
            if place.is_tensor and _is_sum(node):
                other = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
                text = ast.unparse(ast.BinOp(node.left, other, node.right))
                listed = _if(_is_epsilon(place.operands()[-1]), "norm-eps")
                masks = _if("mask" in ast.unparse(node.right), "wrong-keys")
                truth = _truth("wrong-constant", "wrong-function", listed, masks)
                yield Change({place: text}, truth)
            elif place.is_tensor and isinstance(getattr(node, "op", None), ast.USub):
                truth = _truth("wrong-constant", "wrong-function op-skipped")
                yield Change({place: ast.unparse(node.operand)}, truth)

    def _function_change(self, place: Place, name: str, given: str) -> Change:
        own = _OWN_FUNCTIONS.get(place.function.partition(".")[0])
        other = self.choose([one for one in _OTHER_FUNCTIONS[name] if one != own])
        listed = _if(name in ("activation", "silu") and other in _ACTIVATIONS, "activation-kind")
        # Each of these is the function that it replaces, with another exponent or factor.
        rescaled = _if(name == "rsqrt" or other == "exp2", "wrong-constant")
        halved = _if((name, other) == ("rsqrt", "reciprocal"), "op-skipped")
        is_gate_alone = name in ("activation", "silu") and other == "sigmoid"
        named = {"reciprocal": "recip|1 ?/", "sqrt": r"\bsqrt|square root", "gelu_tanh": "gelu"}
        truth = _truth(
            "wrong-function",
            *(listed, rescaled, halved, _if(is_gate_alone, "op-skipped")),
            named=named.get(other, other),
        )
        return Change({place: f"mutant.function({other!r})({given})"}, truth)

    def activations(self) -> Iterator[Change]:
        for place in filter(_is_activation_function, self.places):
            yield self._function_change(place, "activation", "input")

    def functions(self) -> Iterator[Change]:
        for op in self.ops:
            if op.callee in _OTHER_FUNCTIONS and not _is_activation_function(op):
                yield self._function_change(op, op.callee, op.operands()[0].text)

    def _skipping(self, op: Place, kept: Place, *causes: str) -> Iterator[Change]:
        if kept.is_tensor and kept.shapes == op.shapes:
            cast = "" if kept.value.dtype == op.value.dtype else f".to({op.value.dtype})"
            # Whatever took the result now takes the operand.
            truth = _truth("op-skipped", _if(kept.is_activation, "wrong-input"), *causes)
            yield Change({op: f"({kept.text}){cast}"}, truth)

    def arithmetic_left_out(self) -> Iterator[Change]:
        for op in filter(_is_arithmetic, self.ops):
            left, right = op.neighbours.get(op.node.left), op.neighbours.get(op.node.right)
            if left and right:
                yield from self._skipping(op, left, _of_dropped(right, _is_sum(op.node)))
                if isinstance(op.node.op, ast.Add | ast.Mult):
                    yield from self._skipping(op, right, _of_dropped(left, _is_sum(op.node)))
        for place in self.places:
            if isinstance(place.parent, ast.AugAssign) and isinstance(place.parent.op, ast.Div):
                yield Change({place: "1"}, _truth("op-skipped", "topk-unnormalised"))
            elif place.text == "self.bias" and place.is_tensor:
                yield Change({place: "0 * self.bias"}, _truth("op-skipped", "bias-dropped"))

    def calls_left_out(self) -> Iterator[Change]:
        for place in self.places:
            operands = place.operands()
            is_module = place.called_module is not None
            if _is_activation_function(place):
                yield Change({place: "input"}, _truth("op-skipped", "wrong-function wrong-input"))
            elif place.callee.startswith("apply_rotary"):
                text = f"({operands[0].text}, {operands[1].text})"
                yield Change({place: text}, _truth("op-skipped", "wrong-input"))
            elif place.is_tensor and operands and (is_module or place.callee and _is_op(place)):
                if isinstance(place.called_module, torch.nn.Dropout):
                    continue
                is_elementwise = place.callee in (*_OTHER_FUNCTIONS, "pow") or "act" in place.callee
                yield from self._skipping(
                    place,
                    operands[0],
                    _if(is_elementwise, "wrong-function"),
                    _if(place.callee == "pow", "wrong-constant"),
                    _if(re.fullmatch("[qk]_(layer)?norm", place.callee), "qk-norm-skipped"),
                    _if(place.callee == "tanh" and _is_in_attention(place), "softcap-missing"),
                )

    def _weight_truth(self, own: str, other: str, is_matrix: bool) -> Truth:
        """The paths are those of modules or tensors."""
        layer, _, path = other.removeprefix(f"{self.layers_path}.").partition(".")
        name = re.sub(r"\.(weight|bias)$", "", path).rpartition(".")[2]
        is_twin = own.removeprefix(f"{self.layers_path}.").partition(".")[2] == path
        if int(layer) == self.layer:
            named = f"{name}|{_SITES.get(name, name)}"
        else:
            named = rf"\b(layers?|h|blk)[. ]{layer}\b"
        return _truth("wrong-weight", _if(is_twin and is_matrix, "weight-wrong-layer"), named=named)

    def _in_layers(self, named: Any) -> dict[Any, str]:
        return {one: path for path, one in named if path.startswith(f"{self.layers_path}.")}

    def weights(self) -> Iterator[Change]:
        paths = self._in_layers(self.model.named_parameters())
        for place in self.places:
            is_read = getattr(place.parent, "attr", "") not in ("dtype", "shape", "device")
            if not (is_read and isinstance(place.node, ast.Attribute) and place.is_tensor):
                continue
            own = place.value
            others = [paths[one] for one in paths if one is not own and one.shape == own.shape]
            if own in paths and others:
                other = self.choose(others)
                truth = self._weight_truth(paths[own], other, own.ndim > 1)
                yield Change({place: f"mutant.weight({other!r})"}, truth)

    def modules(self) -> Iterator[Change]:
        paths = self._in_layers(self.model.named_modules())
        shapes = {one: [w.shape for w in one.parameters(recurse=False)] for one in paths}
        for place in self.places:
            own = place.called_module
            if not shapes.get(own) or list(own.children()):
                continue
            alike = [one for one in paths if type(one) is type(own) and shapes[one] == shapes[own]]
            if others := [paths[one] for one in alike if one is not own]:
                other, callee = self.choose(others), place.neighbours[place.node.func]
                truth = self._weight_truth(paths[own], other, len(shapes[own][0]) > 1)
                yield Change({callee: f"mutant.like({callee.text}, {other!r})"}, truth)

    def experts(self) -> Iterator[Change]:
        for place in self.places:
            if place.text == "expert_idx" and "_proj[" in ast.unparse(place.parent):
                count = place.neighbours[place.parent.value].value.shape[0]
                following = f"(expert_idx + {self.choose(range(1, count))}) % {count}"
                yield Change({place: following}, _truth("wrong-weight", "permuted"))
                one = f"{following} if expert_idx == {self.choose(range(count))} else expert_idx"
                yield Change({place: one}, _truth("wrong-weight"))

    def variables(self) -> Iterator[Change]:
        for place in (one for one in self.inputs if isinstance(one.node, ast.Name)):
            own = place.value
            others = [
                name
                for name, one in place.variables.items()
                if isinstance(one, torch.Tensor)
                and (one.shape, one.dtype) == (own.shape, own.dtype)
                and not torch.equal(one, own)
            ]
            if not others:
                continue
            other = self.choose(others)
            is_key_as_value = place.text.startswith("value") and other.startswith("key")
            truth = _truth(
                "wrong-input",
                _if(_comes_straight_from(place, place.variables[other]), "op-skipped"),
                _if(_touches_keys(place), "wrong-keys"),
                _if(is_key_as_value, "cache-k-as-v"),
                _if({place.text, other} == {"cos", "sin"}, "wrong-function"),
                _if(place.text == "residual", "residual-normed"),
            )
            yield Change({place: other}, truth)

    def other_rows(self) -> Iterator[Change]:
        for place in self.inputs:
            if place.row_axis is None:
                continue
            keys = _if(_touches_keys(place), "wrong-keys")
            row = self.choose(("previous", "first", "of the last step", "of the first sequence"))
            if row == "of the last step":
                text, causes = f"mutant.of_last_step({place.text})", "not-written"
            elif row == "of the first sequence":
                text, causes = f"mutant.reordered({place.text}, 0, 'first')", ""
            else:
                text = f"mutant.reordered({place.text}, {place.row_axis}, {row!r})"
                causes = _if(row == "previous", "permuted")
            truth = _truth("wrong-input", keys, causes)
            yield Change({place: text}, truth, row == "of the first sequence")

    def partial_products(self) -> Iterator[Change]:
        for op in filter(_is_product, self.ops):
            x = next((one for one in op.operands() if one.is_activation), None)
            if x and (op.callee == "addmm" or x is op.operands()[0]):
                begin, end = self.choose(_SHARES)
                truth = _truth(
                    "partial-sum",
                    _if(end == 1, "tail-skipped"),
                    _if(x.text == "attn_weights", "wrong-keys"),
                    _if(not _is_projection(op), "not-written"),  # the operand has no site
                )
                yield Change({x: f"mutant.zeroed({x.text}, -1, {begin}, {end})"}, truth)

    def partial_sums(self) -> Iterator[Change]:
        for op in (one for one in self.ops if one.callee in ("mean", "sum")):
            x, *others = op.operands()
            axis = others[0].value if others else None
            if x.is_activation and isinstance(axis, int):
                begin, end = self.choose(((0.0, 0.5), (0.5, 1.0), (0.0, 0.75)))
                how = self.choose(("part", "zeroed"))  # a mean divides by fewer, or by all
                truth = _truth("partial-sum", _if(not begin, "tail-skipped"))
                yield Change({x: f"mutant.{how}({x.text}, {axis}, {begin}, {end})"}, truth)

    def experts_left_out(self) -> Iterator[Change]:
        for place in self.places:
            if place.text.startswith("top_k_weights[") and isinstance(place.node, ast.Subscript):
                kept = self.choose(("top_k_pos[:, None] == 0", "expert_idx < 4", "expert_idx != 2"))
                truth = _truth("partial-sum", "op-skipped not-written")
                yield Change({place: f"{place.text} * ({kept})"}, truth)

    def _reordering(self, place: Place, axis: int, order: str, *causes: str) -> Change:
        truth = _truth("permuted", _if(_touches_keys(place), "wrong-keys"), *causes)
        return Change({place: f"mutant.reordered({place.text}, {axis}, {order!r})"}, truth)

    def columns_reordered(self) -> Iterator[Change]:
        for place in self.results + self.inputs:
            is_summed = getattr(place.parent, "attr", "") in ("mean", "sum")  # in any order
            has_columns = place.value.shape[-1] > 1 and place.row_axis != place.value.ndim - 1
            if has_columns and not is_summed:
                order = self.choose(("reversed", "halves swapped", "evens first", "pairs swapped"))
                is_fused = "gate_up" in place.owner + place.text and _is_product(place)
                listed = _if(is_fused and order == "halves swapped", "gate-up-swapped wrong-input")
                yield self._reordering(place, -1, order, listed)

    def heads_reordered(self) -> Iterator[Change]:
        for place in self.results + self.inputs:
            if place.head_axis:
                order = self.choose(("reversed", "rolled", "evens first"))
                is_repeated = re.match("repeat_kv|key_states|value_states", place.text)
                listed = _if(is_repeated and order == "evens first", "gqa-mapping")
                yield self._reordering(place, place.head_axis, order, listed)

    def rows_reordered(self) -> Iterator[Change]:
        for place in self.results:
            if place.row_axis:
                order = self.choose(("reversed", "rolled", "pairs swapped"))
                yield self._reordering(place, place.row_axis, order, "wrong-input")

    def outputs_zeroed(self) -> Iterator[Change]:
        for place in self.results:
            last = place.value.ndim - 1
            axes = [one for one in (last, place.head_axis, place.row_axis) if one]
            axis = self.choose([one for one in axes if place.value.shape[one] > 1] or axes)
            begin, end = self.choose(_SHARES)
            is_site = isinstance(place.parent, ast.Return) or _is_projection(place)
            is_term = _is_sum(place.parent) or "Experts" in place.function
            truth = _truth(
                "not-written",
                _if(_is_product(place) and axis == last and end == 1, "tail-skipped"),
                _if(not is_site and (axis != place.row_axis or is_term), "partial-sum"),
                _if(is_term or place.callee == "rotate_half", "op-skipped"),
                _if(_touches_keys(place), "wrong-keys"),
            )
            yield Change({place: f"mutant.zeroed({place.text}, {axis}, {begin}, {end})"}, truth)

    def _rounding(self, *places: Place) -> Change:
        to, scaled_by = self.choose(_ROUNDINGS)
        texts = {one: f"mutant.rounded({one.text}, {to!r}, {scaled_by!r})" for one in places}
        return Change(texts, _truth("quantised", "precision-lower"))

    def inputs_rounded(self) -> Iterator[Change]:
        for op in filter(_is_product, self.ops):
            yield from (self._rounding(one) for one in op.operands() if one.is_activation)
        yield from (self._rounding(*cached) for cached in self._keys_and_values())

    def _keys_and_values(self) -> Iterator[dict[Place, str]]:
        for place in self.places:
            if place.callee == "attention_interface":
                keys, values = (place.neighbours[one] for one in place.node.args[2:4])
                yield from ({keys: "keys"}, {values: "values"}, {keys: "keys", values: "values"})

    def _positions(self) -> range:
        begin = self.choose(range(STEPS[0]))
        return range(begin, begin + self.choose((1, 4, 8)))

    def keys_missing(self) -> Iterator[Change]:
        for op in self.ops:
            if op.callee == "softmax" and _is_in_attention(op):
                scores = op.operands()[0]
                text = f"mutant.without_keys({scores.text}, {self._positions()})"
                yield Change({scores: text}, _truth("wrong-keys", "partial-sum"))

    def _cache_changes(
        self, call: str, causes: str, needs_two_sequences: bool = False
    ) -> Iterator[Change]:
        for cached in self._keys_and_values():
            given = {"positions": self._positions()}
            texts = {one: call.format(x=one.text, what=cached[one], **given) for one in cached}
            is_left_out = "zeroed" in call and list(cached.values()) == ["values"]
            truth = _truth("wrong-keys", causes, _if(is_left_out, "partial-sum"))
            yield Change(texts, truth, needs_two_sequences)

    def cache_zeroed(self) -> Iterator[Change]:
        return self._cache_changes("mutant.cache_zeroed({x}, {positions})", "not-written")

    def cache_of_positions(self) -> Iterator[Change]:
        shift = self.choose((-8, -4, -1, 1, 4, 8))
        call = f"mutant.cache_of_positions({{x}}, {{positions}}, {shift})"
        return self._cache_changes(call, "wrong-input")

    def cache_of_layer(self) -> Iterator[Change]:
        layer = self.choose([one for one in range(len(self.layers)) if one != self.layer])
        call = f"mutant.cache_of_layer({{x}}, {{positions}}, {layer}, {{what!r}})"
        return self._cache_changes(call, "wrong-input")

    def cache_of_other_sequence(self) -> Iterator[Change]:
        call = "mutant.cache_of_other_sequence({x}, {positions})"
        return self._cache_changes(call, "wrong-input", needs_two_sequences=True)

    def states(self) -> Iterator[Change]:
        """A state stands for the earlier rows, as cached keys do."""
        for place in self.places:
            if place.callee in ("get_recurrent_state", "get_conv_state"):
                first = self.choose(range(1, len(STEPS) - 2))
                steps = range(first, self.choose((first + 1, len(STEPS))))
                for how, causes in (("reset", "partial-sum op-skipped"), ("stale", "")):
                    truth = _truth("wrong-keys", "wrong-input not-written", causes)
                    yield Change({place: f"mutant.state_{how}({place.text}, {steps})"}, truth)


KINDS: dict[str, tuple[Callable[[Offers], Iterator[Change]], ...]] = {
    "constant or sign": (Offers.scalars, Offers.signs),
    "function": (Offers.activations, Offers.functions),
    "op left out": (Offers.arithmetic_left_out, Offers.calls_left_out),
    "weight": (Offers.weights, Offers.modules, Offers.experts),
    "input": (Offers.variables, Offers.other_rows),
    "partial sum": (Offers.partial_products, Offers.partial_sums, Offers.experts_left_out),
    "order": (Offers.columns_reordered, Offers.heads_reordered, Offers.rows_reordered),
    "left zero": (Offers.outputs_zeroed,),
    "rounded": (Offers.inputs_rounded,),
    "cached keys": (
        Offers.keys_missing,
        Offers.cache_zeroed,
        Offers.cache_of_positions,
        Offers.cache_of_layer,
        Offers.cache_of_other_sequence,
    ),
    "recurrent state": (Offers.states,),
}
