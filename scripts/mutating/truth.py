"""What may truly be said of a mutation, and how a verdict measures up to that."""

import math
import re
from dataclasses import dataclass
from typing import Any

_LEEWAY = 0.05
# A graph may hold a constant as its reciprocal, or under a root.
_POWERS = (1, -1, 0.5, -0.5)


@dataclass
class Truth:
    causes: list[str]  # the general one first
    named: str | None = None  # a pattern that the general cause's summary must have
    constant: list[float] | None = None  # the model's and the mutant's

    def _fits_constant(self, parameter: dict[str, Any] | None) -> bool:
        if not self.constant or not parameter:
            return True
        found, stated = parameter.get("value"), parameter.get("model_value")
        if not isinstance(found, int | float):
            return True
        right, wrong = self.constant
        pairs = [(found, wrong)]
        if isinstance(stated, int | float) and stated:
            pairs.append((found / stated, wrong / right))
        return any(
            math.isclose(one, math.copysign(abs(other) ** power, other), rel_tol=_LEEWAY)
            for one, other in pairs
            for power in _POWERS
        )

    def fits_detail(self, finding: dict[str, Any]) -> bool:
        diagnosis = finding.get("diagnosis") or {}
        is_general = finding["cause"] == self.causes[0]
        if self.named and is_general and not re.search(self.named, diagnosis["summary"], re.I):
            return False
        return self._fits_constant(diagnosis.get("parameter"))


def falsehoods(truth: Truth, layer: int, findings: list[dict[str, Any]]) -> list[str]:
    """No cause is true of another layer. The detail is that of the first finding."""
    found = []
    for finding in (one for one in findings if one["cause"]):
        claim = f"{finding['cause']} at layer {finding['layer']}, {finding['site']}"
        if finding["layer"] != layer or finding["cause"] not in truth.causes:
            found.append(claim)
        elif finding is findings[0] and not truth.fits_detail(finding):
            found.append(f"the detail of {claim}")
    return found
