"""The real vLLM and SGLang run tiny models with the settings that people serve with."""

import json
import shutil

import pytest

from tests.support.program import first, make_model, passes, place, refusal, trusted
from tests.support.servers import needs_servers, run_in
from tests.support.transformers_runs import lockstep, torch, transformers

pytestmark = needs_servers

SIZES = "--type bf16 --layers 2 --hidden 128 --heads 4 --kv-heads 2 --vocab 320 --context 256"


def model_of(family, home):
    """vLLM runs a Llama through transformers' code, and has its own for Qwen3."""
    return make_model(home / family, "--family", family, *SIZES.split())


def judged_in(verdict):
    return {place(site) for site in verdict["sites"] if site["status"] == "agrees"}


def test_vllm_with_preemption_drafts_and_all_that_it_must_declare(tmp_path):
    peft = pytest.importorskip("peft")
    model = model_of("llama", tmp_path)
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / "lora")
    result = run_in("vllm", "vllm_under_pressure", tmp_path, model, tmp_path / "lora")

    counts = result["counts"]
    assert counts["vllm:num_preemptions"] > 0
    assert (
        0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_drafts"]
    )
    verdict = passes("check", tmp_path / "pressed")
    assert verdict["coverage"]["trusted"] == []
    assert verdict["numerics"]["kv"] == "fp8" and (1, "k_rope") in judged_in(verdict)
    replies = json.loads((tmp_path / "pressed" / "meta.json").read_text())["generations"]
    assert [len(one["rows"]) for one in replies] == [16, 16, 16, 12]

    assert "1 request with another adapter" in trusted("check", tmp_path / "adapted")
    (tmp_path / "lora").rename(tmp_path / "moved")
    assert "give it with --adapter" in refusal("check", tmp_path / "adapted")
    passes("check", tmp_path / "adapted", "--adapter", tmp_path / "moved")

    assert result["not empty"] == f"{tmp_path / 'pressed'} is not empty"
    assert result["idle"] == "the recording stopped early: no request was recorded"
    assert "ended with an exception" in refusal("check", tmp_path / "interrupted")


def test_vllm_on_two_ranks_with_a_draft_model(tmp_path):
    model = model_of("qwen3", tmp_path)
    result = run_in("vllm", "vllm_on_two_ranks", tmp_path, model, model)
    assert [(one["requests"], one["error"]) for one in result["reports"]] == [(2, "")] * 2
    assert "is not empty" in result["not empty"]
    verdict = passes("check", tmp_path / "clean")
    assert verdict["coverage"]["trusted"] == []
    assert {(1, "k_norm"), (1, "ffn_up")} < judged_in(verdict)
    finding = first("check", tmp_path / "wrong")
    assert (*place(finding), finding["rank"], finding["heads"]) == (1, "v_proj", 1, [1])


def test_a_compiled_vllm_shows_its_attention(tmp_path):
    # That setting leaves out Inductor, which takes minutes.
    run_in("vllm", "vllm_compiled", tmp_path, model_of("llama", tmp_path), VLLM_CPU_CI_ENV="1")
    verdict = passes("check", tmp_path / "clean")
    assert (1, "attn_context") in judged_in(verdict) and (1, "layer_out") not in judged_in(verdict)
    assert any("ran compiled and showed only part" in note for note in verdict["notes"])
    assert place(first("check", tmp_path / "wrong")) == (1, "v_proj")


def test_sglang_on_two_ranks_with_retractions_and_its_own_dumper(tmp_path):
    replies = run_in(
        "sglang",
        "sglang_on_two_ranks",
        tmp_path,
        model_of("llama", tmp_path),
        SGLANG_CPU_OMP_THREADS_BIND="0|0",
        SGLANG_TEST_RETRACT="1",
        DUMPER_ENABLE="1",
        DUMPER_NON_INTRUSIVE_MODE="all",
        DUMPER_DIR="dumped",
        DUMPER_ENABLE_OUTPUT_CONSOLE="0",
    )
    assert any(one["num_retractions"] for one in replies)
    assert any(one["cached_tokens"] for one in replies)
    for dump in ("clean", "dumped"):
        verdict = passes("check", tmp_path / dump)
        assert verdict["coverage"]["trusted"] == [] and (1, "k_rope") in judged_in(verdict)

    next(tmp_path.glob("dumped/*/step=6___rank=0*lockstep_note*")).unlink()
    assert "all the files of step 5" in refusal("check", tmp_path / "dumped")

    # As if Lockstep had not been installed beside the dumper.
    for note in tmp_path.glob("dumped/*/*lockstep_note*"):
        note.unlink()
    assert "--disable-radix-cache" in refusal("check", tmp_path / "dumped")
    for file in tmp_path.glob("dumped/*/*.pt"):
        if int(file.name.removeprefix("step=").partition("_")[0]) > 3:
            file.unlink()
    config = tmp_path / "llama" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 1e-3}))
    converted = lockstep.from_sglang(tmp_path / "dumped", tmp_path / "converted", config.parent)
    assert trusted("check", converted).startswith("the sampler (what it chose")

    shutil.copytree(next((tmp_path / "dumped").iterdir()), tmp_path / "dumped" / "another")
    assert "just one run" in refusal("check", tmp_path / "dumped")


def test_sglang_with_trees_of_drafts(tmp_path):
    replies = run_in("sglang", "sglang_with_drafts", tmp_path, model_of("qwen3", tmp_path))
    assert sum(one["spec_num_correct_drafts"] for one in replies) > 0
    assert passes("check", tmp_path / "drafted")["coverage"]["trusted"] == []
