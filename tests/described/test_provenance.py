"""A graph is tied to the code that it came from, and a claim needs other code than the engine's."""

import json
import os
import shutil

import pytest

from tests.support.described import tiny
from tests.support.dumps import ROOT
from tests.support.program import first, judge, output, passes, place, refusal, trusted
from tests.support.transformers_runs import (
    TOKENS,
    load,
    lockstep,
    run_recorded,
    torch,
    transformers,
)

OWN_CODE = """
import transformers
from helper_of_the_model import FACTOR


class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **named):
        result = super().forward(input_ids, **named)
        result.logits = FACTOR * result.logits
        return result
"""


@pytest.fixture
def own(folder, tmp_path, monkeypatch):
    """A Llama whose own code halves the logits, by a factor from outside its folder."""
    own = shutil.copytree(folder, tmp_path / "own")
    (own / "modeling_own.py").write_text(OWN_CODE)
    (tmp_path / "helper_of_the_model.py").write_text("FACTOR = 0.5")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    config = json.loads((own / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.LlamaForCausalLM"}
    (own / "config.json").write_text(json.dumps(config))
    return own


def test_a_folders_own_code_is_used_or_said_to_be_left_aside(own, folder, tmp_path):
    stock = ("check", run_recorded(load(folder), TOKENS[:9], tmp_path), "--model", own)
    assert "left aside" in trusted(*stock)
    assert first(*stock, "--trust-remote-code")["site"] == "logits"

    helper = tmp_path / "helper_of_the_model.py"
    times = helper.stat()
    helper.write_text("FACTOR = 1.0")
    os.utime(helper, ns=(times.st_atime_ns, times.st_mtime_ns))
    output(
        "describe", own, "-o", tmp_path / "graph.json", "--trust-remote-code", "--max-tokens", 64
    )
    verdict = passes(*stock, "--trust-remote-code")
    assert (verdict["claim"], verdict["coverage"]["trusted"]) == ("model", [])

    stored = (*stock, "--graph", tmp_path / "graph.json")
    (own / "modeling_own.py").write_text(OWN_CODE, newline="\r\n")
    assert trusted(*stored) == ""
    (own / "modeling_own.py").write_text(OWN_CODE.replace("FACTOR *", "2 *"))
    assert "modeling_own.py has changed" in refusal(*stored)


def test_the_same_version_shows_only_kernels(tmp_path):
    subject = tiny("olmo2", tmp_path)
    dump, version = subject.record(subject.load()), f"transformers {transformers.__version__}"
    verdict = passes("check", dump, *subject.options)
    assert (verdict["claim"], verdict["run"]["engine"], verdict["run"]["graph"]) == (
        "kernels",
        version,
        version,
    )
    assert version in trusted("check", dump, *subject.options)
    graph = json.loads(subject.graph.read_text()) | {"transformers": "5.8.1"}
    subject.graph.write_text(json.dumps(graph))
    verdict = passes("check", dump, *subject.options)
    assert (verdict["claim"], verdict["coverage"]["trusted"]) == ("model", [])
    assert {version, "transformers 5.8.1"} <= {
        line.split(None, 1)[-1]
        for line in output("check", dump, *subject.options, "--verbose").splitlines()
        if line.strip()
    }


def test_a_module_boundary_that_moved(tmp_path):
    subject = tiny("gemma", tmp_path)
    model = subject.load("f32")
    model.model.embed_tokens.embed_scale.fill_(1)
    late = model.model.layers[0].register_forward_pre_hook(
        lambda _, given: (given[0] * 8, *given[1:])
    )
    assert "embed_tokens; embed" in trusted("check", subject.record(model), *subject.options)
    late.remove()
    assert first("check", subject.record(model), *subject.options)["site"] == "embed_tokens"


def test_any_work_may_move_between_versions_but_no_fault_hides_there(tmp_path):
    subject = tiny("olmo2", tmp_path)
    model = subject.load("f32")
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.register_forward_hook(lambda _, __, x: torch.nn.functional.silu(x))
    mlp.act_fn = torch.nn.Identity()
    assert first("check", subject.record(model), *subject.options)["layer"] == 1
    graph = json.loads(subject.graph.read_text()) | {"transformers": "5.8.1"}
    subject.graph.write_text(json.dumps(graph))
    assert "mlp.gate_proj in layer 1" in trusted("check", subject.record(model), *subject.options)
    mlp.up_proj.weight.data[:8] *= 1.5
    assert first("check", subject.record(model), *subject.options)["layer"] == 1


def test_another_number_of_experts_diverges_at_the_router(tmp_path):
    subject = tiny("mixtral", tmp_path)
    verdict = judge("check", subject.record(subject.load(num_experts_per_tok=1)), *subject.options)
    finding = verdict["first"]
    assert (finding["layer"], finding["module"]) == (0, "model.layers.0.mlp.gate")
    assert (finding["expected"], finding["actual"]) == (2, 1)


@pytest.mark.parametrize("name", ["embed", "sampled"])
def test_a_module_may_have_a_name_that_a_dump_uses(name, tmp_path):
    source = (
        (ROOT / "tests/support/own_architecture.py")
        .read_text()
        .replace("self.table", f"self.{name}")
    )
    (own := tmp_path / f"with_{name}").mkdir()
    (own / "fade.py").write_text(source)
    classes = {"AutoConfig": "fade.FadeConfig", "AutoModelForCausalLM": "fade.FadeForCausalLM"}
    (own / "config.json").write_text(json.dumps({"model_type": "fade", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(own, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    pytest.importorskip("safetensors.torch").save_file(
        model.state_dict(), own / "model.safetensors"
    )
    with lockstep.record(model, tmp_path / "dump", source=own):
        model(torch.tensor([TOKENS[:9]]))
    verdict = passes("check", tmp_path / "dump", "--trust-remote-code")
    assert (verdict["claim"], (None, f"{name}.out") in map(place, verdict["sites"])) == (
        "kernels",
        True,
    )
