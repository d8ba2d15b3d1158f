"""Graphs and maps that a release wrote, of the model of `make-model --layers 1`."""

from pathlib import Path

import pytest

from tests.support.program import make_model, output, passes, record

GOLDENS = Path(__file__).parents[2] / "goldens"
INPUT = ("--tokens", "1,2,3,4,5,6,7,8", "--steps", 8)


@pytest.mark.parametrize(("graph", "name"), [("graph", "folder"), ("ggml-graph", "m.gguf")])
def test_a_graph_of_format_1_still_gives_its_models_logits(tmp_path, graph, name):
    model = make_model(tmp_path / name, "--layers", 1)
    trace = record(model, tmp_path / "t.h5", *INPUT, "--sites", "logits")
    output("export", trace, "-o", tmp_path / "dump")
    (tmp_path / "dump" / "meta.json").write_text("{}")
    options = "--model", model, "--graph", GOLDENS / f"format-1-{graph}.json"
    verdict = passes("check", tmp_path / "dump", *options)
    assert verdict["run"]["graph"]
    assert verdict["coverage"]["sees"] < 1e-3


def test_a_map_of_format_1_still_pairs_every_tensor(tmp_path):
    model = make_model(tmp_path / "m.gguf", "--layers", 1)
    output("export", record(model, tmp_path / "t.h5", *INPUT), "-o", tmp_path / "dump")
    for file in (tmp_path / "dump").glob("step*/layers.0.*.npy"):
        file.rename(file.with_name(file.name.replace("layers.0.", "blk0_")))
    verdict = passes("check", tmp_path / "dump", "--map", GOLDENS / "format-1-map.json")
    assert verdict["coverage"]["judged"] == 20
