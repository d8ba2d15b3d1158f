"""Dumps whose tensors have names of their own."""

import json
import shutil

import numpy as np
import pytest

from scripts.fault_matrix import scramble
from tests.support.manifests import one_block
from tests.support.program import first, judge, output, passes, place, record, refusal

JOB = "--tokens", ",".join(str(index * 7 + 3) for index in range(24)), "--steps", "20,3,1"


def dump_of(model, home, *options):
    output("export", record(model, home / "run.h5", *JOB, *options), "-o", home / "dump")
    return home / "dump"


def rebuild(dump, tensors_of):
    """tensors_of(sites of a layer) gives that layer's new tensors. Only the logits stay."""
    for step in dump.glob("step*"):
        layers = {}
        for file in [*step.glob("layers.*.npy"), step / "embed.npy", step / "final_norm.npy"]:
            if file.stem.startswith("layers."):
                _, layer, site = file.stem.split(".")
                values = np.load(file)
                layers.setdefault(layer, {})[site] = values.reshape(len(values), -1)
            file.unlink()
        for layer, sites in layers.items():
            for name, values in tensors_of(sites).items():
                np.save(step / f"blk{layer} {name}.npy", values)
    return dump


def paired(dump):
    output("check", dump, "--save-map", dump.with_name("map.json"))
    return json.loads(dump.with_name("map.json").read_text())


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_every_site_is_found_whatever_it_is_called(gguf, tmp_path, precision):
    dump = dump_of(gguf, tmp_path, "--precision", precision)
    named = passes("check", dump)["sites"]
    scramble(dump, "seed")
    assert "unknown site" in refusal("check", dump)
    assert passes("check", dump, "--match")["sites"] == named


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("weight-transposed@0", (0, "q_proj")),
        ("rope-position-offset@1", (1, "q_rope")),
        ("rope-pairing@2", (2, "q_rope")),
        ("gate-up-swapped@3", (3, "ffn_act")),
        ("head-tied", (None, "logits")),
    ],
)
def test_a_fault_is_placed_and_pairing_goes_on_after_it(gguf, tmp_path, fault, where):
    dump = dump_of(gguf, tmp_path, "--inject", fault)
    scramble(dump, fault)
    verdict = judge("check", dump, "--match")
    finding = verdict["first"]
    assert (place(finding), finding["cause"]) == (where, fault.partition("@")[0])
    assert {one["layer"] for one in verdict["findings"]} == {where[0]}
    assert verdict["coverage"]["missing"] == []
    assert (dump / "step0" / f"{finding['tensor']}.npy").exists()


def fused(sites):
    return {
        "qkv": np.hstack([sites["q_proj"], sites["k_proj"], sites["v_proj"]]),
        "gate_up": np.hstack([sites["ffn_gate"], sites["ffn_up"]]),
        "pair": np.stack([sites["ffn_down"], sites["attn_residual"]]),
    }


def test_fused_tensors(gguf, tmp_path):
    sites = paired(rebuild(dump_of(gguf, tmp_path), fused))["sites"]
    found = {path.removeprefix("layers/2/"): one for path, one in sites.items() if "/2/" in path}
    assert {site: (one["tensor"], one["column"] > 0) for site, one in found.items()} == {
        "q_proj": ("blk2 qkv", False),
        "k_proj": ("blk2 qkv", True),
        "v_proj": ("blk2 qkv", True),
        "ffn_gate": ("blk2 gate_up", False),
        "ffn_up": ("blk2 gate_up", True),
        "ffn_down": ("blk2 pair", False),
        "attn_residual": ("blk2 pair", True),
    }


def test_a_fault_in_a_part_of_a_fused_tensor(gguf, tmp_path):
    dump = rebuild(dump_of(gguf, tmp_path, "--inject", "weight-wrong-layer@2:v_proj"), fused)
    finding = first("check", dump, "--match")
    assert place(finding) == (2, "v_proj")
    assert finding["tensor"].startswith("blk2 qkv, from column")


def test_scratch_tensors_are_listed_and_raise_no_alarm(gguf, tmp_path):
    draw = np.random.default_rng(0)

    def with_scratch(sites):
        x, gate = sites["attn_residual"], sites["ffn_gate"]
        return {
            "out": sites["layer_out"],
            "down": sites["ffn_down"],
            "before_gain": x / np.sqrt((x * x).mean(1, keepdims=True)),
            "activated": gate / (1 + np.exp(-gate)),
            "noise": draw.normal(size=x.shape),
            "table": np.ones((7, 5)),
        }

    dump = rebuild(dump_of(gguf, tmp_path), with_scratch)
    assert {name.split()[1] for name in paired(dump)["unpaired"]} == {
        "before_gain",
        "activated",
        "noise",
        "table",
    }
    lines = [line.split() for line in output("show", dump, "--match").splitlines()]
    assert ["layers/1/layer_out", "blk1", "out"] in lines
    assert ["(none)", "blk1", "noise"] in lines


@pytest.mark.parametrize("fault", ["norm-eps@2", "weight-transposed@2:ffn_down", "attn-scale@2"])
def test_layer_outputs_alone(gguf, tmp_path, fault):
    dump = dump_of(gguf, tmp_path, "--inject", fault)
    rebuild(dump, lambda sites: {"out": sites["layer_out"]})
    assert [place(one) for one in judge("check", dump, "--match")["findings"]] == [(2, "layer_out")]


def test_an_order_of_columns_is_never_fitted(gguf, folder, tmp_path):
    dump = rebuild(
        dump_of(gguf, tmp_path), lambda sites: {"q": sites["q_rope"], "out": sites["layer_out"]}
    )
    (dump / "meta.json").unlink()
    options = "check", dump, "--model", folder, "--match"
    assert "layers/1/q_rope" in passes(*options)["coverage"]["missing"]
    declared = passes(*options, "--qk-order", "interleaved")
    assert "layers/1/q_rope" not in declared["coverage"]["missing"]


def test_the_logits_are_the_engines_last_word(gguf, tmp_path):
    dump = rebuild(dump_of(gguf, tmp_path), lambda sites: {"out": sites["layer_out"]})
    for file in dump.glob("*/logits.npy"):
        np.save(file.with_name("scaled.npy"), 1.1 * np.load(file))
        file.rename(file.with_name("head.npy"))
    assert "could be the logits" in refusal("check", dump, "--match")
    order = [*(f"blk{layer} out" for layer in range(4)), "head", "scaled"]
    (dump / "meta.json").write_text(json.dumps({"model": str(gguf), "tensors": order}))
    assert first("check", dump)["tensor"] == "scaled"
    for file in [*dump.glob("*/head.npy"), *dump.glob("*/scaled.npy")]:
        file.unlink()
    assert "no tensor holds the logits" in refusal("check", dump)


def test_an_engine_that_died_in_its_last_step(gguf, tmp_path):
    dump = rebuild(dump_of(gguf, tmp_path), lambda sites: {"out": sites["layer_out"]})
    for name in ("blk3 out", "logits"):
        (dump / "step2" / f"{name}.npy").unlink()
    assert "step 2 lacks" in refusal("check", dump, "--match")


def test_heads_may_come_first_even_if_they_are_as_many_as_the_rows(gguf, tmp_path):
    output("export", record(gguf, tmp_path / "a.h5", *JOB[:3], "15,8,1"), "-o", tmp_path / "dump")
    for file in (tmp_path / "dump").glob("*/layers.1.attn_context.npy"):
        np.save(file.with_name("heads.npy"), np.load(file).transpose(1, 0, 2)[None])
        file.unlink()
    assert paired(tmp_path / "dump")["sites"]["layers/1/attn_context"] == "heads"


def test_a_stored_map(gguf, tmp_path):
    dump = rebuild(dump_of(gguf, tmp_path), fused)
    stored, file = paired(dump), tmp_path / "map.json"
    file.write_bytes(json.dumps(stored, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert passes("check", dump, "--map", file) == passes("check", dump, "--match")
    assert "will not be overwritten" in refusal("check", dump, "--map", file, "--json", file)
    output("export", dump, "--map", file, "-o", tmp_path / "paired.h5")
    assert "blk3 qkv" in output("show", tmp_path / "paired.h5")
    for change, message in (
        ({"sites": {"layers/0/q_proj": "absent"}}, "no tensor 'absent'"),
        ({"sites": {"layers/9/q_proj": "blk0 qkv"}}, "no 'layers/9/q_proj'"),
        ({"sites": {"layers/0/q_proj": {"tensor": "blk0 qkv", "column": 999}}}, "do not hold"),
        ({"version": 2}, "format version 2"),
    ):
        file.write_text(json.dumps(stored | change))
        assert message in refusal("check", dump, "--map", file)


def test_a_gate_takes_a_map_and_fits_nothing(gguf, tmp_path):
    dump = rebuild(dump_of(gguf, tmp_path), lambda sites: {"out": sites["layer_out"]})
    (dump / "meta.json").write_text(json.dumps({"tensors": [f"blk{n} out" for n in range(4)]}))
    engine = f'cp -r {dump}/* "$LOCKSTEP_DUMP"'
    passes("verify", gguf, *JOB, "--run", engine, "--save-map", tmp_path / "m.json")
    feed = f"tokens = [{JOB[1]}], steps = [20, 3, 1]"
    assert "a gate fits nothing" in refusal(
        "gate", one_block(tmp_path, gguf, feed=feed, run=engine)
    )
    manifest = one_block(
        tmp_path,
        gguf,
        feed=feed,
        run=engine,
        extra="map = '{model}.json'\nsites = ['layer_out', 'logits']",
    )
    passes("gate", manifest)
    for file in dump.glob("*/blk1 out.npy"):
        shutil.copy(file, file.with_name("blk2 out.npy"))
    assert first("gate", manifest)["tensor"] == "blk2 out"
