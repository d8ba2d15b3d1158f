"""The causes that are true of a change, beside the general one."""

import ast
import re
from typing import Any

from scripts.mutating.kinds import is_epsilon
from scripts.mutating.places import Place
from scripts.mutating.truth import Truth


def truth_of(general: str, *others: str, **detail: Any) -> Truth:
    return Truth([general, *sorted(set(" ".join(others).split()) - {general})], **detail)


def only_if(holds: object, causes: str) -> str:
    return causes if holds else ""


def causes_of_scalar(scalar: Place) -> str:
    """The listed faults that are another value of it."""
    scales_scores = scalar.text in ("scaling", "self.scaling") or (
        scalar.text == "softcap" and isinstance(getattr(scalar.parent, "op", None), ast.Div)
    )
    return " ".join(
        [
            only_if(is_epsilon(scalar), "norm-eps"),
            only_if(scales_scores, "attn-scale"),
            only_if("routed_scaling" in scalar.text, "routed-scale"),
        ]
    )


def causes_of_dropped(dropped: Place, is_term: bool) -> str:
    """What else it is to leave this operand out."""
    if not dropped.is_tensor:
        is_gain_offset = "Norm" in dropped.function and dropped.value == 1
        offset = only_if(is_gain_offset, "norm-gain-offset")
        return f"wrong-constant {causes_of_scalar(dropped)} {offset}"
    has_factor = any(isinstance(one.value, float) for one in dropped.within())
    is_branch = re.search("expert|mlp|attn_output|_attention", dropped.text)
    return " ".join(
        [
            only_if(is_term and dropped.is_activation, "not-written"),  # the term is zero
            only_if(is_term and has_factor, "wrong-constant"),
            only_if(is_term and is_branch, "partial-sum"),
            only_if(is_term and "shared" in dropped.text, "shared-expert-dropped"),
            only_if(is_term and dropped.text == "expert_output", "routed-scale"),
            only_if(is_term and "bias" in dropped.text, "bias-dropped"),
            only_if(is_term and "mask" in dropped.text, "mask-missing window-ignored wrong-keys"),
        ]
    )
