"""Whatever befalls a recording, a wrong run gets no plain pass and a right one no cause."""

import os
import random

import pytest

from tests.support.mishaps import assert_no_mishap_misleads
from tests.support.program import judge, make_model, run
from tests.support.transformers_runs import TOKENS, load, lockstep, torch

SEED = int(os.environ.get("LOCKSTEP_SEED", "0"))
GENERATIONS = {
    "sampling in a batch": (2, {"do_sample": True, "top_k": 4, "repetition_penalty": 1.3}),
    "speculation": (1, {"prompt_lookup_num_tokens": 2}),
    "an opaque processor": (1, {"do_sample": True, "top_k": 4, "typical_p": 0.9}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "m", "--layers", 2)


def generated(source, dump, generation, fault=None):
    model, (lines, settings) = load(source), GENERATIONS[generation]
    with pytest.MonkeyPatch.context() as patch, lockstep.record(model, dump):
        if fault == "model":
            model.model.layers[1].mlp.up_proj.weight.data *= 2
        elif fault == "sampler":
            patch.setattr(torch, "multinomial", lambda chances, **_: chances.argmin(-1, True))
        torch.manual_seed(0)
        prompts = torch.tensor([TOKENS[line : line + 3] * 2 for line in range(lines)])
        model.generate(prompts, max_new_tokens=4, pad_token_id=0, **settings)
    return dump


@pytest.mark.parametrize(
    ("generation", "fault"),
    [
        ("speculation", "model"),
        ("sampling in a batch", "sampler"),
        ("an opaque processor", "model"),
    ],
)
def test_of_a_dump(source, tmp_path, generation, fault):
    right = generated(source, tmp_path / "right", generation)
    wrong = generated(source, tmp_path / "wrong", generation, fault)
    assert_no_mishap_misleads(right, wrong, tmp_path, random.Random(f"{generation} {SEED}"), 80)


def test_of_shards(source, tmp_path):
    for name, fault in (("right", None), ("wrong", "model")):
        dump = generated(source, tmp_path / f"{name} dump", "speculation", fault)
        (tmp_path / name).mkdir()
        for shard in (1, 2):
            run("check", dump, "--shard", f"{shard}/2", "--json", tmp_path / name / f"{shard}.json")
    assert_no_mishap_misleads(
        *(tmp_path / "right", tmp_path / "wrong", tmp_path, random.Random(SEED), 80),
        command=lambda folder: ("report", *sorted(folder.iterdir())),
    )


def test_a_changed_file_is_named(source, tmp_path):
    dump = generated(source, tmp_path / "dump", "speculation")
    changed = dump / "step1" / "layers.0.ffn_up.npy"
    changed.write_bytes(changed.read_bytes()[:-400] + bytes(400))
    verdict = judge("check", dump)
    assert (verdict["first"]["site"], verdict["first"]["cause"]) == ("ffn_up", None)
    assert "step1/layers.0.ffn_up.npy" in verdict["warnings"][0]
    run("export", dump, "-o", tmp_path / "copy.h5")
    assert judge("check", tmp_path / "copy.h5")["warnings"] == verdict["warnings"]


def test_tensors_may_be_deleted_from_a_sealed_dump(source, tmp_path):
    for name, fault in (("right", None), ("wrong", "model")):
        for file in generated(source, tmp_path / name, "speculation", fault).glob("*/*.attn_*"):
            file.unlink()
    assert judge("check", tmp_path / "right")["coverage"]["trusted"] == []
    assert judge("check", tmp_path / "wrong")["first"]["cause"] == "wrong-constant"
