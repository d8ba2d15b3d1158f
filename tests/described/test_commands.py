"""The other commands, on a described model whose graph is stored."""

import json
import shutil
import sys

import numpy as np
import pytest

from tests.support.described import tiny, tiny_models
from tests.support.families import configure
from tests.support.manifests import one_block
from tests.support.program import (
    PROGRAM,
    first,
    ids,
    judge,
    listed,
    output,
    passes,
    place,
    record,
    refusal,
    run,
)
from tests.support.transformers_runs import torch

INPUT = "--tokens", listed(tiny_models.TOKENS)
WRONG = (2, "attn.c_proj")


@pytest.fixture(autouse=True)
def no_python(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PYTHON", "/no/python")


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return tiny("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def right(subject):
    return subject.record(subject.load("f32"))


@pytest.fixture(scope="module")
def wrong_model(subject, tmp_path_factory):
    model, folder = subject.load("f32"), tmp_path_factory.mktemp("wrong")
    model.transformer.h[2].attn.c_proj.weight.data *= 1.15
    model.save_pretrained(folder)
    shutil.copy(subject.folder / "config.json", folder)
    return folder


@pytest.fixture(scope="module")
def wrong(subject, wrong_model):
    return subject.record(tiny_models.load(wrong_model, "f32"))


def engine(subject, folder):
    """A quick stand-in for a user's engine: the reference, on the weights in `folder`."""
    run_it = f"{PROGRAM} trace {folder} --graph {subject.graph} -o $LOCKSTEP_DUMP.h5"
    feed = "--tokens-file $LOCKSTEP_TOKENS_FILE --steps $LOCKSTEP_STEPS"
    dump = f"rmdir $LOCKSTEP_DUMP && {PROGRAM} export $LOCKSTEP_DUMP.h5 -o $LOCKSTEP_DUMP"
    return f"{run_it} {feed} && {dump} && rm $LOCKSTEP_DUMP/meta.json"


def test_generate_gives_transformers_tokens(subject):
    prompt = tiny_models.TOKENS[:5]
    expected = subject.load("f32").generate(torch.tensor([prompt]), max_new_tokens=8)[0].tolist()
    options = "--graph", subject.graph, "--tokens", listed(prompt), "-n", 8, "--ids"
    assert ids("generate", subject.folder, *options) == expected


@pytest.mark.parametrize("backend", ["avx", "auto"])
def test_a_backend_says_that_it_cannot_run_it(subject, backend):
    message = refusal("verify", subject.folder, "--graph", subject.graph, "--backend", backend)
    assert "gpt2" in message
    assert "--run" in message


def test_verify_runs_transformers(subject, tmp_path):
    script = tmp_path / "engine.py"
    script.write_text(
        f"import sys; sys.path[:0] = {sys.path!r}\n"
        "from os import environ as env\n"
        "from scripts.tiny_models import load, record_cached\n"
        "tokens = eval(open(env['LOCKSTEP_TOKENS_FILE']).read())\n"
        "steps = eval(env['LOCKSTEP_STEPS'])\n"
        "record_cached(load(env['LOCKSTEP_MODEL']), env['LOCKSTEP_DUMP'], tokens, steps)\n"
    )
    options = "--graph", subject.graph, "--run", f"{sys.executable} {script}"
    verdict = passes("verify", subject.folder, *options)
    assert verdict["numerics"]["precision"] == "bf16"
    assert 0 < verdict["drift"]["logits"]["relative"] < 0.1


def test_diff_and_golden(subject, right, wrong, tmp_path):
    options = "--graph", subject.graph, *INPUT
    expected = record(subject.folder, tmp_path / "e.h5", "--backend", "reference", *options)
    output("golden", subject.folder, "-o", tmp_path / "golden.h5", *options)
    for trace, how, method in (
        (expected, subject.options, "replay"),
        (tmp_path / "golden.h5", (), "golden"),
    ):
        assert passes("diff", trace, right, *how)["method"] == method
        assert first("diff", trace, wrong, *how)["layer"] == 2


def test_bisect(subject, wrong_model):
    options = "--graph", subject.graph, "--run", engine(subject, wrong_model), *INPUT
    verdict = judge("bisect", subject.folder, *options)
    assert place(verdict["first"]) == WRONG
    assert len(verdict["bisect"]["tokens"]) == 1


def test_repro(subject, wrong, tmp_path):
    output("repro", wrong, *subject.options, "-o", tmp_path / "case")
    case = {file.stem: np.load(file) for file in (tmp_path / "case").glob("*.npy")}
    assert (np.abs(case["x"] @ case["weight"].T + case["bias"] - case["expected"]) < 1e-5).all()
    assert (np.abs(case["actual"] - case["expected"]) > case["limit"]).any()


def test_reports_name_the_module(subject, wrong, tmp_path):
    files = {f"--{kind}": tmp_path / kind for kind in ("json", "html", "markdown", "junit")}
    shown = run("check", wrong, *subject.options, *sum(files.items(), ())).stdout
    for text in (shown, *(file.read_text() for file in files.values())):
        assert "transformer.h.2.attn.c_proj" in text
    assert run("report", files["--json"]).stdout == shown


def test_a_modules_path_is_a_site(subject, wrong, tmp_path):
    dump = shutil.copytree(wrong, tmp_path / "dump")
    (dump / "meta.json").unlink()
    for file in dump.glob("*/layers.2.attn.c_proj.npy"):
        file.rename(file.with_name("transformer.h.2.attn.c_proj.npy"))
    assert place(first("check", dump, *subject.options)) == WRONG
    file.with_name("transformer.h.2.attn.c_proj.npy").rename(file.with_name("h.2.typo.npy"))
    assert "h.2.typo" in refusal("check", dump, *subject.options)


def test_a_gate_needs_no_python_and_without_replay_no_model(subject, wrong_model, tmp_path):
    model = shutil.copytree(subject.folder, tmp_path / "model")

    def gate(weights, extra=""):
        golden = "golden = { file = 'golden.h5', sites = ['layer_out', 'logits'] }\n"
        manifest = one_block(tmp_path, "M", run=engine(subject, weights), extra=golden + extra)
        spec = f"{{ path = 'model', graph = '{subject.graph}' }}"
        manifest.write_text(manifest.read_text().replace("'M'", spec))
        return "gate", manifest

    assert judge(*gate(subject.folder), "--update")["verdict"] == "pass"
    assert place(first(*gate(wrong_model))) == WRONG
    shutil.rmtree(model)
    passes(*gate(subject.folder, "replay = false"))
    assert place(first(*gate(wrong_model, "replay = false"))) == (2, "layer_out")


def last_of(graph, op):
    return [node for node in graph["nodes"] if node["op"] == op][-1]


DAMAGE = {
    "no graph file": lambda graph: graph.pop("format"),
    "format version 2": lambda graph: graph.update(version=2),
    "does not come before it": lambda graph: graph["nodes"][5].update(inputs=[5]),
    "op 'conv'": lambda graph: graph["nodes"][5].update(op="conv"),
    "does not fit the sizes": lambda graph: last_of(graph, "attention").update(kv_heads=3),
    "tensor 'x' is missing": lambda graph: graph["weights"][0].update(tensor="x"),
    "no buffer 99": lambda graph: graph["programs"][0]["steps"][0]["views"][0].__setitem__(0, 99),
    "last node must give the logits": lambda graph: graph["nodes"].pop(),
    "run describe with --max-tokens 32": lambda graph: graph.update(length=20),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_graph_is_refused(subject, right, tmp_path, message):
    graph = json.loads(subject.graph.read_text())
    DAMAGE[message](graph)
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    said = refusal("check", right, "--model", subject.folder, "--graph", tmp_path / "graph.json")
    assert message in said
    assert "graph.json" in said


def test_a_graph_of_another_configuration_is_refused(subject, right, tmp_path):
    other = configure(shutil.copytree(subject.folder, tmp_path / "other"), layer_norm_epsilon=0.1)
    message = refusal("check", right, "--model", other, "--graph", subject.graph)
    assert "another configuration" in message
    assert "layer_norm_epsilon" in message


def test_a_graph_as_an_editor_saves_it(subject, right, tmp_path):
    text = json.dumps(json.loads(subject.graph.read_text()), indent=1).replace("\n", "\r\n")
    (tmp_path / "graph.json").write_bytes(text.encode("utf-8-sig"))
    passes("check", right, "--model", subject.folder, "--graph", tmp_path / "graph.json")
