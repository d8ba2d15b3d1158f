"""llama.cpp on architectures that are not built in, judged by its own graph or by the source's."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.support import ggml_faults
from tests.support.llama_cpp import CAPTURE, on_each_build
from tests.support.program import (
    first,
    judge,
    listed,
    make_model,
    passes,
    place,
    refusal,
    trusted,
)

pytest.importorskip("gguf")

from tests.support.gguf_files import rewrite  # noqa: E402
from tests.support.tiny_ggufs import (  # noqa: E402
    ARCHITECTURES,
    NEWER_THAN_9222,
    converted_deepseek,
    converted_granite,
    converted_qwen3_moe,
    tiny_gguf,
)

pytestmark = on_each_build

TOKENS = listed((index * 37 + 5) % 150 for index in range(40))


def run_llama(model, dump, *options):
    job = ["--tokens", TOKENS, "--steps", "20,17,1", "--threads", "1"]
    command = [CAPTURE, "--model", model, "--output", dump, *job, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def capture(model, dump, *options):
    result = run_llama(model, dump, *options)
    assert result.returncode == 0, result.stderr
    return dump


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize("options", ["", "--flash-attn off --observe kept"])
@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_pass_with_nothing_but_the_file(
    llama_build, tmp_path, architecture, quantised, options
):
    if architecture in NEWER_THAN_9222 and llama_build == "llama-server":
        pytest.skip("needs a newer llama.cpp")
    model = tiny_gguf(tmp_path / "m.gguf", architecture, quantised)
    verdict = passes("check", capture(model, tmp_path / "dump", *options.split()))
    assert verdict["claim"] == "kernels"
    assert (verdict["coverage"]["unjudged"], verdict["coverage"]["reaches_logits"]) == ([], True)


@pytest.mark.parametrize("flash", ["on", "off"])
def test_a_quantised_cache_in_a_hadamard_basis(tmp_path, flash):
    model = make_model(tmp_path / "m.gguf", "--head-dim", 128, "--layers", 2)
    dump = capture(model, tmp_path / "dump", "--observe=all", "--kv=q4_0", "--flash-attn", flash)
    for spec in ("engine", "builtin"):
        assert passes("check", dump, "--spec", spec)["coverage"]["unjudged"] == []


def test_sparse_attention_is_judged_only_while_it_sees_every_key(llama_build, tmp_path):
    if llama_build == "llama-server":
        pytest.skip("needs a newer llama.cpp")
    plain = tiny_gguf(tmp_path / "plain.gguf", "deepseek32")
    model = rewrite(plain, tmp_path / "m.gguf", {"deepseek32.attention.indexer.top_k": 16})
    assert "mask is neither causal" in refusal("check", capture(model, tmp_path / "dump"))


def test_a_soft_cap_that_the_architecture_lacks_is_no_fault(tmp_path):
    plain = tiny_gguf(tmp_path / "plain.gguf", "gpt2")
    model = rewrite(plain, tmp_path / "m.gguf", {"gpt2.attn_logit_softcapping": 5.0})
    passes("check", capture(model, tmp_path / "dump"))


@pytest.mark.parametrize("architecture", ["gpt-oss", "mamba2", "qwen35"])
def test_every_wrong_kernel_is_the_first_finding(tmp_path, architecture):
    model = tiny_gguf(tmp_path / "m.gguf", architecture)
    dump = capture(model, tmp_path / "dump", "--observe", "all")
    names = json.loads((dump / "meta.json").read_text())["tensors"]
    by_op = {name.rstrip(".0123456789").rpartition(".")[2]: name for name in names}
    assert len(by_op) > 8
    for name in by_op.values():
        file = dump / "step1" / f"{name}.npy"
        right = np.load(file)
        np.save(file, (right + 1) % 8 if "argsort" in name else right * 1.03)
        assert first("check", dump)["tensor"] == name
        np.save(file, right)


def test_listed_faults_are_named_on_its_own_graph(gguf, tmp_path):
    dump = capture(gguf, tmp_path / "dump", "--observe", "all")
    for cause, (name, kernel) in ggml_faults.kernels(16, 10000).items():
        faulty = shutil.copytree(dump, tmp_path / cause)
        ggml_faults.plant(faulty, name, kernel)
        found = first("check", faulty, "--spec", "engine")
        assert (found["tensor"], found["cause"]) == (f"layers.0.{name}", cause)


@pytest.fixture(scope="module")
def gpt2_dump(llama_build, tmp_path_factory):
    home = tmp_path_factory.mktemp("gpt2")
    return capture(tiny_gguf(home / "m.gguf", "gpt2"), home / "dump")


def test_its_graph_serves_the_other_commands(gpt2_dump):
    model, graph = gpt2_dump.with_name("m.gguf"), gpt2_dump / "ggml-graph.json"
    assert "lockstep-llama" in refusal("verify", model, "--run", CAPTURE)
    options = "verify", model, "--graph", graph, "--run", CAPTURE
    assert passes(*options, "--tokens", TOKENS)["drift"]["logits"]["relative"] < 0.01
    assert "record a longer run" in refusal(*options, "--tokens", f"{TOKENS},5")


def node_of(graph, op):
    return next(node for node in graph["nodes"] if node["op"] == op)


DAMAGE = {
    "format version 2": lambda graph: graph.update(version=2),
    "reaches past": lambda graph: node_of(graph, "GELU")["sources"][0].update(offset=9),
    "does not fit": lambda graph: node_of(graph, "MUL_MAT").update(shape=[999, 1, 1, 1]),
    "missing from the model": lambda graph: node_of(graph, "NONE").update(name="other"),
    "does not know ggml's NEW": lambda graph: node_of(graph, "GELU").update(op="NEW"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_graph_or_an_unknown_op_never_passes(gpt2_dump, tmp_path, message):
    graph = tmp_path / "graph.json"
    graph.write_bytes((gpt2_dump / "ggml-graph.json").read_bytes())
    edit(graph, DAMAGE[message])
    assert message in refusal("check", gpt2_dump, "--graph", graph)


def test_it_says_if_observing_changed_the_logits(tmp_path):
    dump = capture(tiny_gguf(tmp_path / "m.gguf", "gpt2"), tmp_path / "dump")
    assert json.loads((dump / "meta.json").read_text())["unobserved_change"] == 0
    edit(dump / "meta.json", lambda meta: meta.update(unobserved_change=0.001))
    assert any("changed the logits by 0.001" in note for note in passes("check", dump)["notes"])
    edit(dump / "meta.json", lambda meta: meta.update(unobserved_change=0.7))
    assert "--observe logits" in refusal("check", dump)


def test_a_built_in_family_is_held_to_its_own_graph(tmp_path):
    model = make_model(tmp_path / "m.gguf", "--type", "q4_0")
    wrong = "--set", "llama.rope.freq_base=500000"
    dump = capture(model, tmp_path / "dump", "--observe", "all", *wrong)
    finding = first("check", dump)
    assert (place(finding), finding["cause"]) == ((0, "q_rope"), "rope-theta")
    assert finding["tensor"] == "layers.0.Qcur.rope"


@pytest.mark.parametrize(
    ("architecture", "key", "stated", "used"),
    [
        ("gpt-oss", "rope.freq_base", 20000.0, 500),
        ("gpt-oss", "rope.freq_base", None, 500),  # which then means 10,000
        ("gpt-oss", "attention.layer_norm_rms_epsilon", 1e-5, 0.1),
        ("gpt2", "attention.layer_norm_epsilon", 1e-5, 0.1),
    ],
)
def test_its_own_graph_is_held_to_what_the_file_states(tmp_path, architecture, key, stated, used):
    key, plain = f"{architecture}.{key}", tiny_gguf(tmp_path / "plain.gguf", architecture)
    model = rewrite(plain, tmp_path / "m.gguf", {key: stated})
    assert "masks" in trusted("check", capture(model, tmp_path / "right"))
    assert (
        first("check", capture(model, tmp_path / "wrong", "--set", f"{key}={used}"))["layer"] == 0
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    from tests.support.described import tiny

    return tiny("qwen3_moe", tmp_path_factory.mktemp("source"), norm_topk_prob=True)


def test_with_the_source_the_model_is_judged(source, tmp_path):
    dump = capture(converted_qwen3_moe(source.folder, tmp_path / "m.gguf"), tmp_path / "dump")
    verdict = passes("check", dump, *source.options)
    assert verdict["claim"] == "model"
    sees = {place(site): site["sensitivity"] for site in verdict["sites"]}
    assert sees[1, "self_attn.o_proj"] < 1e-4  # far below the error of 8 bits


@pytest.mark.parametrize(
    ("tensor", "change", "site"),
    [
        ("attn_v", lambda values: values[::-1], None),
        ("attn_output", np.transpose, "self_attn.o_proj"),
        ("ffn_down_exps", lambda values: 1.1 * values, "mlp.experts"),
        ("ffn_norm", lambda values: values + 1, "post_attention_layernorm"),
    ],
)
def test_a_wrong_conversion_shows_only_against_the_source(source, tmp_path, tensor, change, site):
    name = f"blk.2.{tensor}.weight"
    model = converted_qwen3_moe(
        source.folder, tmp_path / "m.gguf", lambda all: all.update({name: change(all[name])})
    )
    dump = capture(model, tmp_path / "dump")
    passes("check", dump)
    assert place(judge("check", dump, *source.options)["first"]) == (2, site or "self_attn.v_proj")


@pytest.mark.parametrize("quantised", [False, True], ids=["f32", "q8_0"])
def test_latent_attention_is_held_to_its_source(tmp_path, quantised):
    pytest.importorskip("transformers")
    from tests.support.described import tiny

    sizes = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "head_dim": 16}
    latent = tiny("deepseek_v3", tmp_path, qk_head_dim=48, rms_norm_eps=1e-6, **sizes)

    def verdict(name, **changes):
        model = converted_deepseek(latent.folder, tmp_path / f"{name}.gguf", quantised, **changes)
        dump = capture(model, tmp_path / name, "--tokens", listed(n * 37 % 150 for n in range(250)))
        return judge("check", dump, "--model", latent.folder)

    right = verdict("right")
    assert (right["first"], right["warnings"]) == (None, [])
    assert verdict("softmax", expert_gating_func=1)["first"]["layer"] == 1


def test_interleaved_queries_and_keys_are_paired_with_the_sources(tmp_path):
    pytest.importorskip("transformers")
    from tests.support.described import tiny

    granite = tiny("granite", tmp_path, attention_bias=True, attention_multiplier=0.3)

    def verdict(name, *arranged, **changes):
        model = converted_granite(granite.folder, tmp_path / f"{name}.gguf", *arranged, **changes)
        return judge("check", capture(model, tmp_path / name), *granite.options)

    right = verdict("right")
    agreeing = {place(site) for site in right["sites"] if site["status"] == "agrees"}
    assert right["first"] is None and {(3, "self_attn.q_proj"), (3, "self_attn.k_proj")} < agreeing
    wrong = verdict("base", **{"rope.freq_base": 500.0})["first"]
    assert (wrong["layer"], wrong["cause"]) == (0, "rope-theta")
    assert place(verdict("halves", np.copy)["first"]) == (0, "self_attn.o_proj.in")


def test_a_conversion_that_has_moved_is_named(source, tmp_path):
    model = converted_qwen3_moe(source.folder, tmp_path / "m.gguf")
    dump, moved = capture(model, tmp_path / "dump"), model.rename(tmp_path / "moved.gguf")
    assert "m.gguf', has moved" in refusal("check", dump, *source.options)
    passes("check", dump, "--model", moved)
    meta = json.loads((dump / "meta.json").read_text())
    (dump / "meta.json").write_text(json.dumps(meta | {"model": str(moved)}))
    passes("check", dump, *source.options)


@pytest.mark.parametrize("layers", [99, 2])
def test_vulkan(tmp_path, monkeypatch, layers):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    model = make_model(tmp_path / "m.gguf", "--layers", 2, "--kv-heads", 4, "--type", "q8_0")
    options = "--device", "Vulkan0", "--gpu-layers", layers
    result = run_llama(model, tmp_path / "dump", *options)
    if "no device" in result.stderr:
        pytest.skip("needs a llama.cpp with Vulkan, and a driver such as lavapipe")
    assert passes("check", tmp_path / "dump")["numerics"]["profile"] == "llama.cpp-gpu"
    assert passes("check", tmp_path / "dump", "--spec", "engine")["claim"] == "kernels"
    wrong = capture(model, tmp_path / "wrong", *options, "--set", "llama.rope.freq_base=500000")
    assert first("check", wrong)["layer"] == 0
