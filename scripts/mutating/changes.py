"""The changes that a layer's source offers, by kind, each with the causes that are true of it."""

import ast
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.module_sites import layers_of
from scripts.mutating.kinds import (
    ACTIVATIONS,
    OTHER_FUNCTIONS,
    comes_straight_from,
    is_activation_function,
    is_arithmetic,
    is_epsilon,
    is_in_attention,
    is_op,
    is_product,
    is_projection,
    is_sum,
    touches_keys,
)
from scripts.mutating.places import Place
from scripts.mutating.runs import STEPS
from scripts.mutating.true_causes import causes_of_dropped, causes_of_scalar, only_if, truth_of
from scripts.mutating.truth import Truth

# The same function in another spelling would only round differently.
_OWN_FUNCTIONS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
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


class Offers:
    """Each public method gives one sort of change at every place of the layer that allows it."""

    def __init__(self, model: Any, places: list[Place], chance: random.Random) -> None:
        self.model, self.places, self.choose = model, places, chance.choice
        self.layer = places[0].layer
        self.layers_path, self.layers = layers_of(model)
        self.ops = [place for place in places if is_op(place)]
        self.results = [op for op in self.ops if op.is_activation]
        takers = self.ops + [place for place in places if place.called_module is not None]
        self.inputs = [one for op in takers for one in op.operands() if one.is_activation]

    def scalars(self) -> Iterator[Change]:
        for place in self.places:
            taker = place.neighbours.get(place.parent)
            is_taken = taker and (is_arithmetic(taker) or taker.callee == "layer_norm")
            if not (is_taken and isinstance(place.value, float) and place.value):
                continue
            factor = self.choose(_FACTORS)
            wrong = self.choose(_EPSILONS) if is_epsilon(place) else place.value * factor
            may_be_folded = is_sum(place.parent) and not is_epsilon(place)
            constant = None if may_be_folded else [place.value, wrong]
            listed = causes_of_scalar(place)
            yield Change(
                {place: repr(wrong)}, truth_of("wrong-constant", listed, constant=constant)
            )

    def signs(self) -> Iterator[Change]:
        for place in self.places:
            node = place.node
            if place.is_tensor and is_sum(node):
                other = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
                text = ast.unparse(ast.BinOp(node.left, other, node.right))
                listed = only_if(is_epsilon(place.operands()[-1]), "norm-eps")
                masks = only_if("mask" in ast.unparse(node.right), "wrong-keys")
                truth = truth_of("wrong-constant", "wrong-function", listed, masks)
                yield Change({place: text}, truth)
            elif place.is_tensor and isinstance(getattr(node, "op", None), ast.USub):
                truth = truth_of("wrong-constant", "wrong-function op-skipped")
                yield Change({place: ast.unparse(node.operand)}, truth)

    def _function_change(self, place: Place, name: str, given: str) -> Change:
        own = _OWN_FUNCTIONS.get(place.function.partition(".")[0])
        other = self.choose([one for one in OTHER_FUNCTIONS[name] if one != own])
        listed = only_if(name in ("activation", "silu") and other in ACTIVATIONS, "activation-kind")
        # Each of these is the function that it replaces, with another exponent or factor.
        rescaled = only_if(name == "rsqrt" or other == "exp2", "wrong-constant")
        halved = only_if((name, other) == ("rsqrt", "reciprocal"), "op-skipped")
        is_gate_alone = name in ("activation", "silu") and other == "sigmoid"
        named = {"reciprocal": "recip|1 ?/", "sqrt": r"\bsqrt|square root", "gelu_tanh": "gelu"}
        truth = truth_of(
            "wrong-function",
            *(listed, rescaled, halved, only_if(is_gate_alone, "op-skipped")),
            named=named.get(other, other),
        )
        return Change({place: f"mutant.function({other!r})({given})"}, truth)

    def activations(self) -> Iterator[Change]:
        for place in filter(is_activation_function, self.places):
            yield self._function_change(place, "activation", "input")

    def functions(self) -> Iterator[Change]:
        for op in self.ops:
            if op.callee in OTHER_FUNCTIONS and not is_activation_function(op):
                yield self._function_change(op, op.callee, op.operands()[0].text)

    def _skipping(self, op: Place, kept: Place, *causes: str) -> Iterator[Change]:
        if kept.is_tensor and kept.shapes == op.shapes:
            cast = "" if kept.value.dtype == op.value.dtype else f".to({op.value.dtype})"
            # Whatever took the result now takes the operand.
            truth = truth_of("op-skipped", only_if(kept.is_activation, "wrong-input"), *causes)
            yield Change({op: f"({kept.text}){cast}"}, truth)

    def arithmetic_left_out(self) -> Iterator[Change]:
        for op in filter(is_arithmetic, self.ops):
            left, right = op.neighbours.get(op.node.left), op.neighbours.get(op.node.right)
            if left and right:
                yield from self._skipping(op, left, causes_of_dropped(right, is_sum(op.node)))
                if isinstance(op.node.op, ast.Add | ast.Mult):
                    yield from self._skipping(op, right, causes_of_dropped(left, is_sum(op.node)))
        for place in self.places:
            if isinstance(place.parent, ast.AugAssign) and isinstance(place.parent.op, ast.Div):
                yield Change({place: "1"}, truth_of("op-skipped", "topk-unnormalised"))
            elif place.text == "self.bias" and place.is_tensor:
                yield Change({place: "0 * self.bias"}, truth_of("op-skipped", "bias-dropped"))

    def calls_left_out(self) -> Iterator[Change]:
        for place in self.places:
            operands = place.operands()
            is_module = place.called_module is not None
            if is_activation_function(place):
                yield Change({place: "input"}, truth_of("op-skipped", "wrong-function wrong-input"))
            elif place.callee.startswith("apply_rotary"):
                text = f"({operands[0].text}, {operands[1].text})"
                yield Change({place: text}, truth_of("op-skipped", "wrong-input"))
            elif place.is_tensor and operands and (is_module or place.callee and is_op(place)):
                if isinstance(place.called_module, torch.nn.Dropout):
                    continue
                is_elementwise = place.callee in (*OTHER_FUNCTIONS, "pow") or "act" in place.callee
                yield from self._skipping(
                    place,
                    operands[0],
                    only_if(is_elementwise, "wrong-function"),
                    only_if(place.callee == "pow", "wrong-constant"),
                    only_if(re.fullmatch("[qk]_(layer)?norm", place.callee), "qk-norm-skipped"),
                    only_if(place.callee == "tanh" and is_in_attention(place), "softcap-missing"),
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
        return truth_of(
            "wrong-weight", only_if(is_twin and is_matrix, "weight-wrong-layer"), named=named
        )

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
                yield Change({place: following}, truth_of("wrong-weight", "permuted"))
                one = f"{following} if expert_idx == {self.choose(range(count))} else expert_idx"
                yield Change({place: one}, truth_of("wrong-weight"))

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
            truth = truth_of(
                "wrong-input",
                only_if(comes_straight_from(place, place.variables[other]), "op-skipped"),
                only_if(touches_keys(place), "wrong-keys"),
                only_if(is_key_as_value, "cache-k-as-v"),
                only_if({place.text, other} == {"cos", "sin"}, "wrong-function"),
                only_if(place.text == "residual", "residual-normed"),
            )
            yield Change({place: other}, truth)

    def other_rows(self) -> Iterator[Change]:
        for place in self.inputs:
            if place.row_axis is None:
                continue
            keys = only_if(touches_keys(place), "wrong-keys")
            row = self.choose(("previous", "first", "of the last step", "of the first sequence"))
            if row == "of the last step":
                text, causes = f"mutant.of_last_step({place.text})", "not-written"
            elif row == "of the first sequence":
                text, causes = f"mutant.reordered({place.text}, 0, 'first')", ""
            else:
                text = f"mutant.reordered({place.text}, {place.row_axis}, {row!r})"
                causes = only_if(row == "previous", "permuted")
            truth = truth_of("wrong-input", keys, causes)
            yield Change({place: text}, truth, row == "of the first sequence")

    def partial_products(self) -> Iterator[Change]:
        for op in filter(is_product, self.ops):
            x = next((one for one in op.operands() if one.is_activation), None)
            if x and (op.callee == "addmm" or x is op.operands()[0]):
                begin, end = self.choose(_SHARES)
                truth = truth_of(
                    "partial-sum",
                    only_if(end == 1, "tail-skipped"),
                    only_if(x.text == "attn_weights", "wrong-keys"),
                    only_if(not is_projection(op), "not-written"),  # the operand has no site
                )
                yield Change({x: f"mutant.zeroed({x.text}, -1, {begin}, {end})"}, truth)

    def partial_sums(self) -> Iterator[Change]:
        for op in (one for one in self.ops if one.callee in ("mean", "sum")):
            x, *others = op.operands()
            axis = others[0].value if others else None
            if x.is_activation and isinstance(axis, int):
                begin, end = self.choose(((0.0, 0.5), (0.5, 1.0), (0.0, 0.75)))
                how = self.choose(("part", "zeroed"))  # a mean divides by fewer, or by all
                truth = truth_of("partial-sum", only_if(not begin, "tail-skipped"))
                yield Change({x: f"mutant.{how}({x.text}, {axis}, {begin}, {end})"}, truth)

    def experts_left_out(self) -> Iterator[Change]:
        for place in self.places:
            if place.text.startswith("top_k_weights[") and isinstance(place.node, ast.Subscript):
                kept = self.choose(("top_k_pos[:, None] == 0", "expert_idx < 4", "expert_idx != 2"))
                truth = truth_of("partial-sum", "op-skipped not-written")
                yield Change({place: f"{place.text} * ({kept})"}, truth)

    def _reordering(self, place: Place, axis: int, order: str, *causes: str) -> Change:
        truth = truth_of("permuted", only_if(touches_keys(place), "wrong-keys"), *causes)
        return Change({place: f"mutant.reordered({place.text}, {axis}, {order!r})"}, truth)

    def columns_reordered(self) -> Iterator[Change]:
        for place in self.results + self.inputs:
            is_summed = getattr(place.parent, "attr", "") in ("mean", "sum")  # in any order
            has_columns = place.value.shape[-1] > 1 and place.row_axis != place.value.ndim - 1
            if has_columns and not is_summed:
                order = self.choose(("reversed", "halves swapped", "evens first", "pairs swapped"))
                is_fused = "gate_up" in place.owner + place.text and is_product(place)
                listed = only_if(
                    is_fused and order == "halves swapped", "gate-up-swapped wrong-input"
                )
                yield self._reordering(place, -1, order, listed)

    def heads_reordered(self) -> Iterator[Change]:
        for place in self.results + self.inputs:
            if place.head_axis:
                order = self.choose(("reversed", "rolled", "evens first"))
                is_repeated = re.match("repeat_kv|key_states|value_states", place.text)
                listed = only_if(is_repeated and order == "evens first", "gqa-mapping")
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
            is_site = isinstance(place.parent, ast.Return) or is_projection(place)
            is_term = is_sum(place.parent) or "Experts" in place.function
            truth = truth_of(
                "not-written",
                only_if(is_product(place) and axis == last and end == 1, "tail-skipped"),
                only_if(not is_site and (axis != place.row_axis or is_term), "partial-sum"),
                only_if(is_term or place.callee == "rotate_half", "op-skipped"),
                only_if(touches_keys(place), "wrong-keys"),
            )
            yield Change({place: f"mutant.zeroed({place.text}, {axis}, {begin}, {end})"}, truth)

    def _rounding(self, *places: Place) -> Change:
        to, scaled_by = self.choose(_ROUNDINGS)
        texts = {one: f"mutant.rounded({one.text}, {to!r}, {scaled_by!r})" for one in places}
        return Change(texts, truth_of("quantised", "precision-lower"))

    def inputs_rounded(self) -> Iterator[Change]:
        for op in filter(is_product, self.ops):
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
            if op.callee == "softmax" and is_in_attention(op):
                scores = op.operands()[0]
                text = f"mutant.without_keys({scores.text}, {self._positions()})"
                yield Change({scores: text}, truth_of("wrong-keys", "partial-sum"))

    def _cache_changes(
        self, call: str, causes: str, needs_two_sequences: bool = False
    ) -> Iterator[Change]:
        for cached in self._keys_and_values():
            given = {"positions": self._positions()}
            texts = {one: call.format(x=one.text, what=cached[one], **given) for one in cached}
            is_left_out = "zeroed" in call and list(cached.values()) == ["values"]
            truth = truth_of("wrong-keys", causes, only_if(is_left_out, "partial-sum"))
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
                    truth = truth_of("wrong-keys", "wrong-input not-written", causes)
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
