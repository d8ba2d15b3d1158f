"""`lockstep describe`, and graphs that the other commands get for themselves."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.described import tiny_models
from tests.support.families import configure
from tests.support.program import first, judge, output, passes, place, refusal, run
from tests.support.transformers_runs import lockstep, torch, transformers

from tests.support import own_architecture  # isort: skip


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    return tiny_models.save("opt", tmp_path_factory.mktemp("opt") / "model")


def own_model(folder, **settings):
    torch.manual_seed(0)
    model = own_architecture.FadeForCausalLM(own_architecture.FadeConfig(**settings))
    tiny_models.save_shaken(model, folder)
    shutil.copy(own_architecture.__file__, folder / "fade.py")
    classes = {"AutoConfig": "fade.FadeConfig", "AutoModelForCausalLM": "fade.FadeForCausalLM"}
    configure(folder, auto_map=classes)
    return model.bfloat16()


def test_an_architecture_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    model = own_model(folder)
    with (folder / "fade.py").open("a") as code:
        code.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    right = tiny_models.record_cached(model, tmp_path / "right")
    assert "--trust-remote-code" in refusal("check", right, "--model", folder)
    assert not (tmp_path / "ran").exists()

    options = "--model", folder, "--trust-remote-code"
    judged = {place(site) for site in passes("check", right, *options)["sites"]}
    assert {(1, "fade"), (1, "block"), (1, "block.call1"), (1, "layer_out")} <= judged
    model.layers[1].fade.rate.data += 0.2
    finding = first("check", tiny_models.record_cached(model, tmp_path / "wrong"), *options)
    assert (*place(finding), finding["module"]) == (1, "fade", "layers.1.fade")


def test_an_unknown_op_is_named_and_never_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, graph = tmp_path / "model", tmp_path / "graph.json"
    dump = tiny_models.record_cached(own_model(folder, odd_op=True), tmp_path / "dump")
    described = run("describe", folder, "-o", graph, "--trust-remote-code", "--max-tokens", 32)
    assert (described.returncode, "aten.i0" in described.stderr) == (0, True)
    assert "aten.i0" in refusal("check", dump, "--model", folder, "--graph", graph)
    verdict = judge("check", dump, "--model", folder, "--graph", graph, "--allow-partial")
    assert verdict["coverage"]["unjudged"] == [f"layers/{layer}/layer_out" for layer in range(3)]


def test_check_needs_no_option_and_keeps_the_graph(opt, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    model = tiny_models.load(opt)
    with lockstep.record(model, tmp_path / "dump"):
        model.generate(torch.tensor([[5, 6, 7, 8]]), max_new_tokens=3, min_new_tokens=3)
    assert passes("check", tmp_path / "dump")["claim"] == "kernels"
    (kept,) = (tmp_path / "cache" / "graphs").iterdir()
    written = kept.stat().st_mtime_ns
    passes("check", tmp_path / "dump")
    assert kept.stat().st_mtime_ns == written

    other = configure(shutil.copytree(opt, tmp_path / "other"), activation_function="gelu")
    assert place(first("check", tmp_path / "dump", "--model", other)) == (0, "activation_fn")


def test_the_configuration_alone_gives_the_same_graph(tmp_path):
    folder = tiny_models.save("mixtral", tmp_path / "model")
    output("describe", folder, "-o", tmp_path / "with.json")
    (folder / "model.safetensors").unlink()
    assert "mixtral" in output("describe", folder, "-o", tmp_path / "without.json")
    graphs = [json.loads((tmp_path / f"{name}.json").read_text()) for name in ("with", "without")]
    names = [{weight.get("tensor") for weight in graph["weights"]} for graph in graphs]
    # transformers stacks the experts and renames them as it loads.
    assert "model.layers.3.block_sparse_moe.experts.7.w2.weight" in names[0]
    assert names[0] == names[1]
    assert len(graphs[0]["nodes"]) == len(graphs[1]["nodes"])


def test_the_language_model_of_a_multimodal_folder(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "model_type": "clip_vision_model"}
    text = tiny_models.config_of("olmo2").to_dict()
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=319)
    folder = tmp_path / "model"
    tiny_models.save_shaken(transformers.LlavaForConditionalGeneration(config), folder)
    model = transformers.LlavaForConditionalGeneration.from_pretrained(folder)
    passes("check", tiny_models.record_cached(model, tmp_path / "right"))
    model.model.language_model.layers[2].mlp.up_proj.weight.data *= 1.01
    finding = first("check", tiny_models.record_cached(model, tmp_path / "wrong"))
    assert finding["module"] == "model.language_model.layers.2.mlp.up_proj"


def test_without_python_or_transformers_one_line_says_what_to_install(opt, tmp_path):
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    for python in (bare, tmp_path / "absent"):
        environment = os.environ | {"LOCKSTEP_PYTHON": str(python)}
        message = refusal("describe", opt, "-o", tmp_path / "graph.json", env=environment)
        assert "pip install torch transformers" in message
    assert not (tmp_path / "graph.json").exists()


def test_trained_gpt2_passes_in_bf16(gpt2, tmp_path):
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(gpt2)(text).input_ids[:96]
    model = tiny_models.load(gpt2)
    dump = tiny_models.record_cached(model, tmp_path / "dump", tokens, [94, 1, 1])
    coverage = passes("check", dump)["coverage"]
    assert (coverage["rows"], coverage["unjudged"], coverage["missing"]) == (96, [], [])


def test_an_absurd_number_of_layers_is_refused(opt, tmp_path):
    model = configure(shutil.copytree(opt, tmp_path / "model"), num_hidden_layers=1 << 31)
    assert str(1 << 31) in refusal("describe", model, "-o", tmp_path / "graph.json")
