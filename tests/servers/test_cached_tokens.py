"""What a server's dump declares: cached tokens that it lacks, prompts, overrides and more."""

import json

import numpy as np
import pytest

from tests.support import dumps
from tests.support.families import configure
from tests.support.program import (
    first,
    judge,
    listed,
    make_model,
    output,
    passes,
    record,
    refusal,
    trusted,
)

TOKENS = [(index * 37 + 5) % 251 + 3 for index in range(30)]
SITES = {
    "every site": lambda name: True,
    "layer outputs": lambda name: name.endswith(("layer_out", "logits")),
}


def dump_of(model, home, wanted=SITES["every site"], precision="bf16"):
    job = "--tokens", listed(TOKENS), "--steps", "20,9,1", "--precision", precision
    dump = dumps.dump(record(model, home / "trace.h5", *job), home / "dump", wanted)
    (dump / "meta.json").write_text(json.dumps({"model": str(model), "precision": precision}))
    return dump


def without_first_step(dump):
    for file in dump.glob("step0/*"):
        if file.stem != "tokens":
            file.unlink()
    return dumps.edit_meta(dump, unrecorded_steps=[0])


def with_names_of_its_own(dump):
    for file in dump.glob("step*/layers.*"):
        file.rename(file.with_name(f"own.{file.name}"))
    return dumps.edit_meta(dump, tensors=[file.stem for file in dump.glob("step1/own.*")])


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("sites", SITES)
def test_the_reference_stands_in_for_cached_tokens(gguf, tmp_path, sites, precision):
    dump = dump_of(gguf, tmp_path, SITES[sites], precision)
    whole = passes("check", dump)
    verdict = passes("check", without_first_step(dump))
    assert verdict["coverage"]["trusted"] == []
    assert verdict["coverage"]["sees"] < 2 * whole["coverage"]["sees"]
    assert any("20 cached tokens were not recorded" in note for note in verdict["notes"])

    # The cache held what another id gives.
    np.save(dump / "step0" / "tokens.npy", [*TOKENS[:5], *reversed(TOKENS[5:20])])
    verdict = judge("check", dump)
    assert (verdict["first"]["layer"], verdict["first"]["position"]) == (0, 20)
    assert any("took its first 20 tokens from a cache" in note for note in verdict["notes"])


def test_every_command_takes_such_a_dump(gguf, tmp_path):
    dump = with_names_of_its_own(without_first_step(dump_of(gguf, tmp_path)))
    judged = passes("check", dump)["coverage"]
    output("export", dump, "-o", tmp_path / "copy.h5")
    assert passes("check", tmp_path / "copy.h5")["coverage"]["judged"] == judged["judged"]
    passes("check", dump, "--rows", 2)
    passes("check", dump, "--layers", 1)
    output("repro", dump, "layers/1/attn_context", "-o", tmp_path / "repro")
    assert len(np.load(tmp_path / "repro" / "k.npy")) > 20


def test_a_step_is_either_recorded_or_not(gguf, tmp_path):
    dump = dump_of(gguf, tmp_path)
    assert "lists the step of step1" in refusal(
        "check", dumps.edit_meta(dump, unrecorded_steps=[1])
    )
    dumps.edit_meta(without_first_step(dump), unrecorded_steps=[])
    assert "step 0 lacks" in refusal("check", dump)


@pytest.mark.parametrize(
    ("prompt", "position"),
    [([*TOKENS[:7], 9, *TOKENS[8:]], 7), (TOKENS[:-1], 29), ([*TOKENS, 9], 30)],
    ids=["another id", "shorter", "longer"],
)
def test_a_reply_must_follow_its_own_prompt(gguf, tmp_path, prompt, position):
    dump = dump_of(gguf, tmp_path)
    np.save(dump / "step2" / "sampled.npy", [np.load(dump / "step2" / "logits.npy").argmax()])
    reply = {"rows": [[2, 0]], "prompt": TOKENS}
    passes("check", dumps.edit_meta(dump, sampling={"temperature": 0}, generations=[reply]))
    finding = first("check", dumps.edit_meta(dump, generations=[reply | {"prompt": prompt}]))
    assert (finding["cause"], finding["position"]) == ("token-not-fed", position)


@pytest.mark.parametrize(
    "stored", [{}, {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}]
)
@pytest.mark.parametrize(
    "overrides",
    [{"rope_theta": 500.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}],
)
def test_an_override_counts_however_rope_is_spelt(tmp_path, stored, overrides):
    dump = dump_of(make_model(tmp_path / "run", "--rope-theta", 500), tmp_path)
    model = make_model(tmp_path / "stored")
    configure(model, **stored)
    assert first("check", dump, "--model", model)["cause"] == "rope-theta"
    verdict = passes("check", dumps.edit_meta(dump, overrides=overrides), "--model", model)
    assert str(model) in json.dumps(verdict["run"])


def test_tensors_that_pair_with_no_layer_are_a_gap(gguf, tmp_path):
    dump = dump_of(gguf, tmp_path, lambda name: name == "logits", "f32")
    notes = passes("check", dumps.edit_meta(dump, device="cuda:0, compiled"))["notes"]
    assert any("all its layers are judged as one span" in note for note in notes)
    for step in dump.glob("step*"):
        np.save(step / "junk.npy", np.ones((len(np.load(step / "tokens.npy")), 7), np.float32))
    assert "site of any layer" in refusal("check", dumps.edit_meta(dump, tensors=["junk"]))


def test_a_recorder_says_what_it_left_out_or_why_it_stopped(gguf, tmp_path):
    dump = dumps.edit_meta(dump_of(gguf, tmp_path), left_out="2 requests with media")
    assert trusted("check", dump) == "what the recorder left out: 2 requests with media"
    (dump / "UNFINISHED").write_text("the disk is full\nand more\n")
    assert "did not finish (the disk is full);" in refusal("check", dump)
