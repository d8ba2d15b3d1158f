"""The survey's planting and scoring, without the program."""

import random
from contextlib import ExitStack

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from scripts import tiny_models  # noqa: E402
from scripts.mutating import mutations, runs  # noqa: E402
from scripts.mutating.changes import KINDS  # noqa: E402
from scripts.mutating.places import places_in  # noqa: E402
from scripts.mutating.truth import Truth, falsehoods  # noqa: E402

OF_LLAMA = [kind for kind in KINDS if kind != "recurrent state"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return runs.load(tiny_models.save("llama", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="module")
def draw(model):
    places = places_in(model)

    def seeded(kind, seed, scope=mutations.EVERYWHERE):
        return mutations.draw(model, places, kind, scope, random.Random(f"{kind} {seed}"))

    return seeded


def test_a_seed_fixes_the_mutation(draw):
    def drawn(seed):
        return [draw(kind, seed).described() for kind in OF_LLAMA]

    assert drawn(1) == drawn(1) != drawn(2)


def layer_outputs(model, inputs):
    """Each layer is fed `inputs`, which the first run fills, so no error is passed on."""
    outputs = {layer: [] for layer in model.model.layers}

    def feed(layer, arguments):
        return inputs.setdefault((layer, len(outputs[layer])), arguments)

    def keep(layer, _arguments, result):
        outputs[layer].append(result)

    with ExitStack() as undo:
        for layer in outputs:
            undo.enter_context(layer.register_forward_pre_hook(feed))
            undo.enter_context(layer.register_forward_hook(keep))
        runs.logits_of(model)
    return [torch.cat(steps, dim=1) for steps in outputs.values()]


@pytest.mark.parametrize("kind", OF_LLAMA)
def test_only_the_chosen_layer_changes_and_only_for_a_while(model, draw, kind):
    inputs = {}
    right = layer_outputs(model, inputs)

    def wrong_layers():
        outputs = layer_outputs(model, inputs)
        return [layer for layer, one in enumerate(outputs) if not torch.equal(one, right[layer])]

    drawn = (draw(kind, seed) for seed in range(9))
    mutation = next(one for one in drawn if one.sequences == 1)
    with mutation.planted(model):
        assert wrong_layers() == [mutation.change.place.layer]
    assert wrong_layers() == []
    assert "mutant" not in mutation.change.place.source.function.__globals__


def test_a_narrow_mutation_leaves_the_rest_alone(model, draw):
    right = runs.logits_of(model, 2)

    def wrong_rows(scope):
        with draw("left zero", 1, scope).planted(model):
            return (runs.logits_of(model, 2) != right).any(-1)

    assert wrong_rows(mutations.SEQUENCE).any(1).sum() == 1
    assert wrong_rows(mutations.DECODE).any(0).nonzero().min() == sum(runs.STEPS[:2])


@pytest.mark.parametrize(
    ("layer", "cause", "value", "is_false"),
    [
        (2, "wrong-constant", 0.51, False),
        (2, None, 0.5, False),
        (2, "wrong-constant", 0.4, True),
        (2, "permuted", 0.5, True),
        (3, "wrong-constant", 0.5, True),
    ],
)
def test_a_cause_is_false_by_its_id_its_layer_or_its_detail(layer, cause, value, is_false):
    diagnosis = {"summary": "", "parameter": {"value": value, "model_value": 0.25}}
    finding = {"layer": layer, "site": "attn_scores", "cause": cause, "diagnosis": diagnosis}
    truth = Truth(["wrong-constant"], constant=[0.25, 0.5])
    assert bool(falsehoods(truth, 2, [finding])) == is_false
