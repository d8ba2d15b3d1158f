"""Real servers of SmolLM2, judged by their replies."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from scripts.server_survey import OLLAMA_TEMPLATE, SERVE, running
from tests.support import llama_cpp
from tests.support.mock_api import gateway_to
from tests.support.program import first, judge, make_model, passes, place, run
from tests.support.servers import needs_servers

gguf_files = pytest.importorskip("tests.support.gguf_files")

SMALL = ("-n", 24, "--max-tokens", 48)
BRIEF = ("--prompt", "The old map showed a road across the", "-n", 16)


@pytest.fixture(autouse=True)
def _llama_server():
    llama_cpp.folder_of("llama-server")


def serve(*words):
    return "--serve", shlex.join(map(str, (SERVE, *words)))


def value_of(finding):
    return finding["diagnosis"]["parameter"]["value"]


def test_llama_server_passes_and_its_rope_base_is_fitted(smollm2_quantised):
    model = smollm2_quantised("f16")
    verdict = passes("verify", model, *serve("llama-server"), *SMALL)
    assert verdict["run"]["engine"].startswith("llama-server ")
    assert verdict["coverage"]["trusted"] == ["the sampler"]
    assert verdict["coverage"]["sees"] < 0.05
    found = first("verify", model, *serve("llama-server", "--rope-freq-base", 90000), *BRIEF)
    assert found["cause"] == "rope-theta"
    assert value_of(found) == pytest.approx(90000, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--chat-template", "zephyr"), "template-differs"),
        (("--override-kv", "tokenizer.ggml.add_bos_token=bool:true"), "tokenizer-differs"),
        (("--override-kv", "tokenizer.ggml.eos_token_id=int:30"), "stop-differs"),
    ],
)
def test_llama_server_before_the_model(smollm2_quantised, flags, cause):
    verdict = judge("verify", smollm2_quantised("Q8_0"), *serve("llama-server", *flags), *BRIEF)
    assert [(one["site"], one["cause"]) for one in verdict["findings"]] == [("tokens", cause)]


def test_llama_server_with_other_weights(smollm2_quantised):
    other = serve("llama-server", "-m", smollm2_quantised("Q4_K_M"))
    found = first("verify", smollm2_quantised("f16"), *other, *BRIEF)
    assert found["cause"] == "other-weights"
    assert value_of(found) in (4, 5, 6)


def test_llama_server_in_a_gate_under_git_and_behind_a_gateway(smollm2_quantised, tmp_path):
    model = smollm2_quantised("f16")
    right, wrong = serve("llama-server")[1], serve("llama-server", "--rope-freq-base", 50000)[1]
    statuses = [
        run("bisect", model, "--git", "--serve", one, *BRIEF).returncode for one in (right, wrong)
    ]
    assert statuses == [0, 1]
    with (
        running(model, tmp_path / "log", "llama-server") as url,
        gateway_to(url, "/v1/completions") as front,
    ):
        (tmp_path / "gate.toml").write_text(f"""
            models.smol = "{model}"
            inputs.brief = {{ prompt = "{BRIEF[1]}", generate = 16 }}
            engines.running = {{ url = "{front}" }}
            engines.started = {{ serve = {json.dumps(wrong)} }}
            [[cases]]
            models = "smol"
            inputs = "brief"
            backends = ["running", "started"]
            precisions = "f16"
            caches = "f16"
        """)
        passed, failed = (
            case["result"] for case in judge("gate", tmp_path / "gate.toml")["gate"]["cases"]
        )
    assert passed["verdict"] == "pass"
    assert failed["first"]["cause"] == "rope-theta"


def test_llama_server_with_tokens_that_are_parts_of_characters(gguf):
    assert passes("verify", gguf, *serve("llama-server"))["run"]["rows"] >= 96


def test_a_cut_keeps_each_layers_kind(tmp_path):
    """Gemma 2 has a window in every other layer, so layer 3 cannot be served as a layer 0."""
    model = make_model(tmp_path / "m.gguf", "--family", "gemma2")
    verdict = judge("bisect", model, *with_larger_ffn(3, tmp_path))
    assert verdict["first"]["layer"] == 3
    assert "of another kind" in verdict["notes"][-1]
    # llama.cpp aborts on the cut that has only layer 0.
    verdict = judge("bisect", model, *with_larger_ffn(1, tmp_path))
    assert (verdict["first"]["layer"], verdict["first"]["after_site"]) == (1, "embed")
    assert "one of 0 to 1" in verdict["warnings"][0]


def with_larger_ffn(layer, home):
    """It serves a copy of its file, in which that layer's FFN has a larger input."""
    (home / "plant.py").write_text(f"""
import os, shutil, gguf
shutil.copy(os.environ["LOCKSTEP_MODEL"], "{home}/planted.gguf")
for tensor in gguf.GGUFReader("{home}/planted.gguf", "r+").tensors:
    if tensor.name == "blk.{layer}.ffn_norm.weight":
        tensor.data[:] *= 1.05
""")
    server = serve("llama-server", "-m", home / "planted.gguf")[1]
    return "--serve", f"{sys.executable} {home}/plant.py && exec {server}"


def test_cutting_places_a_fault_in_llama_server(smollm2_quantised, tmp_path):
    verdict = judge("bisect", smollm2_quantised("f16"), *with_larger_ffn(11, tmp_path), *BRIEF)
    assert place(verdict["first"]) == (11, "layer_out")


@needs_servers
def test_ollama(smollm2_quantised, tmp_path):
    model = smollm2_quantised("f16")
    template = f'TEMPLATE """{OLLAMA_TEMPLATE}"""'
    verdict = passes("verify", model, *serve("ollama", template), *SMALL)
    assert verdict["run"]["engine"].startswith("Ollama ")
    wrong = gguf_files.rewrite(model, tmp_path / "m.gguf", {"llama.rope.freq_base": 90000.0})
    with running(wrong, tmp_path / "log", "ollama") as url:
        template, base = judge("verify", model, "--url", url, *BRIEF)["findings"]
    assert (template["cause"], base["cause"]) == ("template-differs", "rope-theta")


@needs_servers
def test_an_api_of_chats_that_gives_only_text(smollm2_quantised, tmp_path):
    """Ollama's, behind a gateway that hides what it is."""
    model, template = smollm2_quantised("f16"), f'TEMPLATE """{OLLAMA_TEMPLATE}"""'
    wrong = gguf_files.rewrite(model, tmp_path / "m.gguf", {"llama.rope.freq_base": 90000.0})
    with running(model, tmp_path / "log", "ollama", template) as url, gateway_to(url) as front:
        verdict = passes("verify", model, "--url", front, *BRIEF)
    assert verdict["run"]["engine"] == "an OpenAI-style API"
    with running(wrong, tmp_path / "log", "ollama", template) as url, gateway_to(url) as front:
        assert first("verify", model, "--url", front, *BRIEF)["cause"] == "rope-theta"


@needs_servers
@pytest.mark.parametrize(("server", "name"), [("vllm", "vLLM 0"), ("sglang", "SGLang 1")])
def test_vllm_and_sglang(smollm2, tmp_path, monkeypatch, server, name):
    monkeypatch.setenv("PLANTED_FAULT", str(tmp_path / "fault"))
    monkeypatch.setenv("LOCKSTEP_API_KEY", "a-key")
    (tmp_path / "fault").touch()
    with running(smollm2, tmp_path / "log", server, "--api-key", "a-key") as url:
        verdict = passes("verify", smollm2, "--url", url, *SMALL)
        (tmp_path / "fault").write_text("ffn 20 2")
        found = first("verify", smollm2, "--url", url, *BRIEF)
    assert verdict["run"]["engine"].startswith(name)
    assert verdict["numerics"]["precision"] == "bf16"
    assert not any(words.startswith("its ") for words in verdict["coverage"]["trusted"])
    assert "layers.20.ffn_down" in found["diagnosis"]["summary"]
    assert value_of(found) == pytest.approx(2, rel=0.05)


def test_mlx(smollm2, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("mlx_lm")
    verdict = passes("verify", smollm2, *serve("mlx"), *BRIEF)
    assert verdict["run"]["engine"].startswith("mlx_lm.server 0")
    assert not any(words.startswith("its ") for words in verdict["coverage"]["trusted"])
    wrong = Path(shutil.copytree(smollm2, tmp_path / "wrong", copy_function=os.symlink))
    config = json.loads((wrong / "config.json").read_text())
    (wrong / "config.json").unlink()
    (wrong / "config.json").write_text(json.dumps(config | {"rope_theta": 10000}))
    found = first("verify", smollm2, *serve("mlx", "--model", wrong), *BRIEF)
    assert found["cause"] == "rope-theta"
    assert value_of(found) == pytest.approx(10000, rel=0.1)
