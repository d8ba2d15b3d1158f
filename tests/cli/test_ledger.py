"""Whatever a run obliges is judged, named as trusted, or refused."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support import traces
from tests.support.dumps import edit_meta
from tests.support.manifests import one_block
from tests.support.program import (
    first,
    judge,
    make_model,
    output,
    passes,
    place,
    record,
    refusal,
    run,
    trusted,
)

JOB = ("--tokens", "5,6,7,8,9,10,11,12", "--steps", "5,1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "m", "--layers", 3)


def exported(model, folder, *options):
    output("export", record(model, folder.with_suffix(".h5"), *JOB, *options), "-o", folder)
    return folder


@pytest.fixture
def dump(model, tmp_path):
    return exported(model, tmp_path / "dump")


def remove(dump, *patterns):
    for file in {one for pattern in patterns for one in dump.glob(pattern)}:
        file.unlink()


@pytest.mark.parametrize(
    ("absent", "options", "words"),
    [
        ([], [], ""),
        (["*/layers.*", "*/[ef][mi]*"], [], ""),
        (["step[123]/logits*"], [], "the logits of 3 of the 4 rows that a token is chosen from"),
        (["*/logits*"], [], "the logits"),
        (["*/layers.[12].*", "*/[fl][io]*"], [], "all or part of layers 1-2; the logits"),
        ([], ["--layers", "1"], "the lookup; layers 0, 2; the logits"),
        ([], ["--sites", "layer_out"], "the logits"),
    ],
)
def test_what_was_left_out_is_trusted_by_name(dump, absent, options, words):
    remove(dump, *absent)
    assert trusted("check", dump, *options) == words


def test_a_sample_and_an_excused_gap_are_trusted(model, dump):
    assert trusted("verify", model, "--rows", 2) == "the rows outside the sample"
    remove(dump, "step1/layers.*")
    assert "step 1 lacks" in trusted("check", dump, "--allow-partial")


def test_junit_and_a_gate_say_it_too(model, dump, tmp_path):
    report = output("check", dump, "--sites", "layer_out", "--junit", "-")
    assert ElementTree.fromstring(report).findtext(".//system-out") == "PASS (on trust: the logits)"
    assert (
        trusted("gate", one_block(tmp_path, model, extra="sites = ['layer_out']")) == "the logits"
    )


@pytest.mark.parametrize("how", ["layers", "embeddings"])
def test_zeros_do_not_pass(dump, how):
    for file in dump.glob("*/*.npy"):
        if (values := np.load(file)).dtype.kind == "f":
            np.save(file, 0 * values)
    remove(dump, "*/*attn_scores*", "*/*attn_probs*")
    edit_meta(dump, **{"inputs": "embeddings"} if how == "embeddings" else {})
    assert "are zero" in refusal("check", dump, *(["--layers", 2] if how == "layers" else []))


def test_only_the_steps_that_were_fed_embeddings_are_trusted(model, tmp_path):
    dump = exported(model, tmp_path / "dump", "--inject", "embed-scale=8")
    assert trusted("check", edit_meta(dump, inputs="embeddings")) == "given embeddings"
    finding = first("check", edit_meta(dump, embedded_steps=[0]))
    assert (finding["site"], finding["step"]) == ("embed", 1)


def test_files_that_are_not_read(dump):
    for harmless in ("engine.log", "step0/notes.txt", "step0/.DS_Store", "step1/Thumbs.db"):
        (dump / harmless).touch()
    assert trusted("check", dump) == ""
    (dump / "step2" / "logits.pt").touch()
    shutil.copytree(dump / "step0", dump / "decode")
    assert trusted("check", dump) == "what was dumped but not read: decode, step2/logits.pt"


def test_steps_beside_ranks_are_two_runs(model, dump):
    exported(model, dump / "rank0", "--inject", "gqa-mapping@1")
    assert "two runs" in refusal("check", dump)


def test_every_rank_counts(model, tmp_path):
    (dump := tmp_path / "dump").mkdir()
    for rank in (0, 1):
        exported(model, dump / f"rank{rank}")
    top = int(np.load(dump / "rank0/step3/logits.npy").argmax())
    np.save(dump / "rank1/step3/sampled.npy", [top + 1])
    assert first("check", dump)["site"] == "tokens"
    np.save(dump / "rank0/step3/sampled.npy", [top])
    assert "rank 1 chose id" in refusal("check", dump)
    remove(dump, "*/*/sampled.npy")
    assert "had 4 ranks" in refusal("check", edit_meta(dump / "rank0", ranks=4).parent)
    edit_meta(dump / "rank0", ranks=2)
    remove(dump, "rank1/*/[efl]*")
    assert "rank 1 holds no tensor" in refusal("check", dump)


def test_a_missing_step_is_no_fault_of_the_engine(dump):
    shutil.rmtree(dump / "step1")
    assert "there is no step 1" in refusal("check", dump)
    remove(dump, "*/positions.npy")
    verdict = judge("check", dump)
    assert (verdict["first"]["cause"], verdict["warnings"][0][-18:]) == (None, "there is no step 1")


def test_kernels_that_run_only_unobserved(dump):
    assert trusted("check", edit_meta(dump, unobserved_change=1e-7)) == ""
    assert "only unobserved" in trusted("check", edit_meta(dump, unobserved_change=0.19))
    assert "unobserved" in refusal("check", edit_meta(dump, unobserved_change=-0.3))


def test_a_map_that_stops_short_of_a_new_op(dump, tmp_path):
    for file in dump.glob("*/logits.npy"):
        file.rename(file.with_stem("head"))
    run("check", dump, "--save-map", tmp_path / "map.json")
    mapped = ("check", dump, "--map", tmp_path / "map.json")
    for factor, words in ((1, ""), (0.5, "what the map leaves out but may be the logits: capped")):
        for file in dump.glob("*/head.npy"):
            np.save(file.with_stem("capped"), factor * np.load(file))
        assert trusted(*mapped) == words


@pytest.mark.parametrize("form", ["dump", "h5"])
def test_shards_of_runs_that_differ_in_one_value_do_not_merge(model, tmp_path, form):
    def shard(trace, index):
        if form == "dump":
            output("export", trace, "-o", trace := trace.with_suffix(""))
        run("check", trace, "--shard", f"{index}/2", "--json", tmp_path / f"{index}.json")
        return tmp_path / f"{index}.json"

    good = record(model, tmp_path / "good.h5", *JOB)
    with traces.editing(good):
        pass
    with traces.editing(bad := shutil.copy(good, tmp_path / "bad.h5")) as (arrays, _):
        arrays["layers/0/q_proj"][2, 0, 0] += 1
    assert "different traces" in refusal("report", shard(good, 1), shard(bad, 2))


def test_shards_of_different_models_do_not_merge(model, dump, tmp_path):
    (dump / "meta.json").unlink()
    other = make_model(tmp_path / "other", "--layers", 3, "--seed", 1)
    for index, own in enumerate((model, other), 1):
        run(
            "check",
            dump,
            "--model",
            own,
            "--shard",
            f"{index}/2",
            "--json",
            tmp_path / f"{index}.json",
        )
    assert "different models" in refusal("report", *tmp_path.glob("?.json"))


def test_a_trace_that_the_reference_cannot_model(dump):
    edit_meta(dump, unmodelled="a mask of its own")
    assert "a mask of its own" in refusal("check", dump)
    verdict = passes("check", dump, "--allow-partial")
    assert {place(site)[1] for site in verdict["sites"] if site["status"] == "unjudged"} == {
        "attn_scores",
        "attn_probs",
        "attn_context",
    }
    assert (
        json.loads((dump / "meta.json").read_text())["unmodelled"]
        in verdict["coverage"]["trusted"][0]
    )
