"""Draws a mutation of one layer, and plants it for a while."""

import ast
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from scripts.mutating.changes import KINDS, Change, Offers
from scripts.mutating.mutant import Mutant
from scripts.mutating.places import Place
from scripts.mutating.source import Rewrite, expression, following, with_global

EVERYWHERE, HEADS, DECODE, SEQUENCE = "everywhere", "some heads", "decode steps", "one sequence"
NARROW_SCOPES = (HEADS, DECODE, SEQUENCE)
# The recorder, or the cache, would notice if these ran twice.
_OBSERVED = ("softmax", "apply_rotary", "attention_interface", "update", "get_")


def _parsed(text: str, _replaced: Any) -> Any:
    return expression(text)


@dataclass
class Mutation:
    kind: str
    scope: str
    change: Change

    @property
    def sequences(self) -> int:
        return 2 if self.scope == SEQUENCE or self.change.needs_two_sequences else 1

    def _rewrites(self) -> dict[ast.AST, Rewrite]:
        return {place.node: partial(_parsed, text) for place, text in self.change.texts.items()}

    def described(self) -> dict[str, Any]:
        place, rewrites = self.change.place, self._rewrites()
        return {
            "layer": place.layer,
            "kind": self.kind,
            "scope": self.scope,
            "sequences": self.sequences,
            "module": place.owner,
            "function": place.function,
            "before": place.source.line_of(place.node, {}),
            "after": place.source.line_of(place.node, rewrites),
            "truth": asdict(self.change.truth),
        }

    @contextmanager
    def planted(self, model: Any) -> Iterator[None]:
        """For one run. The function has the mutated code only while that one module runs."""
        place, mutant = self.change.place, Mutant(model)
        source = place.source
        mutated = source.compiled(self._rewrites())

        def switch(owner: tuple[int, str] | None) -> None:
            is_due = self.scope != DECODE or mutant.rows == 1
            is_on = is_due and owner == (place.layer, place.owner)
            source.function.__code__ = mutated if is_on else source.code

        with (
            with_global(source.function, "mutant", mutant),
            following(model, switch),
            model.register_forward_pre_hook(mutant.start_step, with_kwargs=True),
        ):
            yield


def _may_run_twice(place: Place) -> bool:
    return not any(
        one.called_module is not None or one.callee.startswith(_OBSERVED) for one in place.within()
    )


def _narrowed_text(
    place: Place, text: str, scope: str, share: tuple[float, float]
) -> tuple[Place, str] | None:
    """The smallest expression around the change that has the axis takes part of it from that."""
    around: Place | None = place
    while around and _may_run_twice(around):
        axis = around.head_axis if scope == HEADS else 0 if around.has_sequences else None
        if around.is_tensor and axis is not None:
            wrong = around.source.text_of(around.node, {place.node: partial(_parsed, text)})
            return around, f"mutant.only({around.text}, {wrong}, {axis}, {share[0]}, {share[1]})"
        around = around.neighbours.get(around.parent)
    return None


def _narrowed(change: Change, scope: str, share: tuple[float, float]) -> Change | None:
    if scope == EVERYWHERE:
        return change
    if scope == DECODE:
        if not change.place.callee.startswith("apply_rotary"):
            return change
        # Not to rotate a lone row is to give it position 0.
        causes = [*change.truth.causes, "rope-position-restart"]
        return replace(change, truth=replace(change.truth, causes=causes))
    texts = [_narrowed_text(place, text, scope, share) for place, text in change.texts.items()]
    return replace(change, texts=dict(filter(None, texts))) if all(texts) else None


def draw(
    model: Any, places: list[Place], kind: str, scope: str, chance: random.Random
) -> Mutation | None:
    """A layer, then a sort of change that it offers, then a place. None if it offers none."""
    layer = chance.choice(sorted({place.layer for place in places}))
    offers = Offers(model, [place for place in places if place.layer == layer], chance)
    share = chance.choice(((0.0, 0.5), (0.5, 1.0), *[(0.25, 0.5), (0.75, 1.0)] * (scope == HEADS)))
    for offer in chance.sample(KINDS[kind], len(KINDS[kind])):
        changes = list(offer(offers))
        chance.shuffle(changes)
        for change in changes:
            if narrowed := _narrowed(change, scope, share):
                return Mutation(kind, scope, narrowed)
    return None
