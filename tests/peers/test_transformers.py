"""Holds the reference to transformers site by site, and replay to transformers' own rounding."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.families import RECIPES, YARN, configure
from tests.support.program import ids, judge, listed, make_model, output, passes, record
from tests.support.transformers_runs import (
    DTYPES,
    TOKENS,
    load,
    lockstep,
    run_recorded,
    torch,
    transformers,
)


def assert_reference_matches(folder, tokens, tmp_path):
    job = (
        "--tokens",
        listed(tokens),
        "--backend",
        "reference",
        "--products",
        "scalar",
        "--float64",
    )
    ours = lockstep.load(record(folder, tmp_path / "t.h5", *job))
    dump = run_recorded(load(folder, torch.float64), tokens, tmp_path)
    output("export", dump, "-o", tmp_path / "theirs.h5", "--float64")
    theirs = lockstep.load(tmp_path / "theirs.h5")
    assert set(ours) == set(theirs)
    del theirs["steps"]
    for name, values in theirs.items():
        if name.endswith("attn_scores"):
            values = np.where(values < -1e30, 0, values)  # masked
        # Even in f64, transformers computes norms, RoPE angles and softmax in f32.
        assert ours[name].shape == values.shape
        error = np.abs(ours[name] - values).reshape(len(tokens), -1).max(axis=1)
        assert (error <= 3e-5 * np.abs(values).reshape(len(tokens), -1).max(axis=1)).all(), name


def assert_no_alarm(folder, tokens, precision, attention, tmp_path):
    model = load(folder, DTYPES[precision], attention)
    verdict = passes("check", run_recorded(model, tokens, tmp_path, [len(tokens) - 8, 6, 1, 1]))
    assert verdict["numerics"]["precision"] == precision
    assert verdict["coverage"]["missing"] == []
    assert (verdict["coverage"]["omitted"] == []) == (attention == "eager")


@pytest.fixture(scope="module")
def chat(smollm2):
    return ids(
        "tokenize",
        smollm2,
        "--prompt",
        "<|im_start|>user\nWhat is 12 × 3? Réponds vite.<|im_end|>\n",
    )


@pytest.mark.parametrize(
    "recipe",
    [
        (),
        ("--tied", "--type", "bf16", "--shards", 3, "--kv-heads", 8, "--rope-theta", 500000),
        (
            "--type",
            "f16",
            "--hidden",
            51,
            "--ffn",
            97,
            "--heads",
            3,
            "--kv-heads",
            1,
            "--head-dim",
            22,
        ),
    ],
)
def test_reference_on_a_random_model(tmp_path, recipe):
    assert_reference_matches(make_model(tmp_path / "model", *recipe), TOKENS, tmp_path)


@pytest.mark.parametrize("name", RECIPES)
def test_every_family_and_scaling(tmp_path, name):
    folder = make_model(tmp_path / "model", *RECIPES[name])
    assert_reference_matches(folder, TOKENS, tmp_path)
    for precision in DTYPES:
        assert_no_alarm(folder, TOKENS, precision, "eager", tmp_path)

    before = record(folder, tmp_path / "before.h5")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_parameters" in (folder / "config.json").read_text()
    passes("diff", before, record(folder, tmp_path / "after.h5"), "--exact")


def yarn(**settings):
    usual = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    return {"rope_scaling": usual | settings}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (RECIPES["qwen2"], {"max_window_layers": 2}),
        (RECIPES["qwen2"], {"use_sliding_window": False}),
        (RECIPES["gemma2"], {"query_pre_attn_scalar": 16, "hidden_act": "gelu"}),
        (RECIPES["gemma3"], {"sliding_window_pattern": 3, "rope_local_base_freq": 300.0}),
        (RECIPES["gemma3"], {"final_logit_softcapping": 2.0}),
        (YARN, yarn(beta_fast=8.0, beta_slow=2.0, attention_factor=1.3)),
        (YARN, yarn(truncate=False, mscale=0.7, mscale_all_dim=1.5)),
        ((), {"hidden_act": "gelu"}),
    ],
)
def test_rarer_settings(tmp_path, recipe, settings):
    folder = configure(make_model(tmp_path / "model", *recipe), **settings)
    assert_reference_matches(folder, TOKENS, tmp_path)


def test_attn_factor_is_passed_over(tmp_path):
    folder = configure(make_model(tmp_path / "model", *YARN), **yarn(attn_factor=0.8782))
    passes("check", run_recorded(load(folder), TOKENS, tmp_path))


@pytest.fixture
def multimodal(tmp_path):
    """A Gemma 3 that also takes images. Its language model alone is in `text` beside it."""
    text = make_model(tmp_path / "text", *RECIPES["gemma3"])
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
    }
    language = transformers.AutoModelForCausalLM.from_pretrained(text)
    config = transformers.Gemma3Config(
        text_config=language.config, vision_config=vision, mm_tokens_per_image=4
    )
    both = transformers.Gemma3ForConditionalGeneration(config)
    both.model.language_model.load_state_dict(language.model.state_dict())
    both.save_pretrained(tmp_path / "both")
    return tmp_path / "both"


def test_the_language_model_of_a_multimodal_gemma3(multimodal, tmp_path):
    text = record(multimodal.with_name("text"), tmp_path / "text.h5")
    passes("diff", text, record(multimodal, tmp_path / "both.h5"), "--exact")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_recording_a_multimodal_gemma3(multimodal, tmp_path, attention):
    assert_no_alarm(multimodal, TOKENS, "f32", attention, tmp_path)
    model = load(multimodal, attention=attention)
    assert isinstance(model, transformers.Gemma3ForConditionalGeneration)
    with lockstep.record(model, tmp_path / "dump") as dump:
        model.generate(torch.tensor([TOKENS[:9]]), max_new_tokens=3, do_sample=False)
    assert passes("check", dump)["run"]["steps"] == [9, 1, 1]


def test_a_mask_of_four_axes_is_refused(multimodal, tmp_path):
    model, tokens = load(multimodal), torch.tensor([[1, 2]])
    refused = pytest.raises(ValueError, match=r"attention_mask as \[batch, tokens\]")
    with lockstep.record(model, tmp_path / "dump"), refused:
        model(tokens.repeat(2, 1), attention_mask=torch.ones(2, 1, 2, 2))


@pytest.mark.parametrize(
    ("weights", "casts", "declared"),
    [
        (torch.float32, [torch.bfloat16], "bf16"),
        (torch.float32, [torch.float16], "f16"),
        (torch.float32, [None], "f32"),
        (torch.float32, [None, torch.bfloat16, None], "bf16"),
        (torch.float64, [torch.bfloat16], "f64"),  # autocast leaves f64 alone
    ],
)
def test_autocast_is_declared_as_the_precision(folder, tmp_path, weights, casts, declared):
    model = load(folder, weights)
    with lockstep.record(model, tmp_path):
        for cast in casts:
            with torch.autocast("cpu", cast, enabled=cast is not None):
                model(torch.tensor([[1, 2]]))
    assert json.loads((tmp_path / "meta.json").read_text())["precision"] == declared


def run_autocast(folder, tokens, attention, tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        return run_recorded(load(folder, attention=attention), tokens, tmp_path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_no_alarm_under_autocast_on_smollm2(smollm2, tmp_path, attention):
    passes("check", run_autocast(smollm2, TOKENS, attention, tmp_path))


def test_no_alarm_under_autocast_with_sharp_attention(tmp_path):
    folder = make_model(tmp_path / "m", "--layers", 2, "--qk-spread", 6)
    dump = run_autocast(folder, TOKENS, "sdpa", tmp_path)
    passes("check", dump)
    for file in dump.glob("*/*attn_context.npy"):
        file.unlink()
    passes("check", dump)


def test_an_f32_residual_is_told_its_precision(folder, tmp_path):
    dump = run_autocast(folder, TOKENS, "sdpa", tmp_path)
    for file in dump.rglob("*.*"):
        if not file.name.endswith(("tokens.npy", "layer_out.npy")):
            file.unlink()
    verdict = judge("check", dump, "--model", folder)
    assert (verdict["verdict"], verdict["first"]["cause"]) == ("diverged", None)
    assert "agrees with --precision bf16" in verdict["warnings"][0]
    passes("check", dump, "--model", folder, "--precision", "bf16")


def test_reference_on_stories(stories, tmp_path):
    assert_reference_matches(stories / "hf", TOKENS, tmp_path)


def test_reference_on_smollm2(smollm2, chat, tmp_path):
    assert_reference_matches(smollm2, chat, tmp_path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_on_a_random_model(folder, tmp_path, precision, attention):
    assert_no_alarm(folder, TOKENS, precision, attention, tmp_path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_on_smollm2(smollm2, chat, tmp_path, precision, attention):
    assert_no_alarm(smollm2, chat, precision, attention, tmp_path)


def test_recording_follows_generate_and_changes_nothing(folder, tmp_path):
    model, prompt = load(folder), torch.tensor([TOKENS[:9]])
    with lockstep.record(model, tmp_path / "dump") as dump:
        for _ in range(2):
            recorded = model.generate(prompt, max_new_tokens=3, do_sample=False)
    assert model.generate(prompt, max_new_tokens=3, do_sample=False).equal(recorded)
    lockstep.assert_agrees(dump)
    assert lockstep.check(dump, folder)["run"]["steps"] == [9, 1, 1] * 2


def test_half_of_a_pass_is_not_judged(folder, tmp_path):
    model = load(folder)
    model.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), lockstep.record(model, tmp_path):
        model(torch.tensor([[1, 2]]))
    with pytest.raises(lockstep.CouldNotJudge, match="did not finish"):
        lockstep.check(tmp_path)
    (tmp_path / "UNFINISHED").unlink()
    assert not lockstep.check(tmp_path)["coverage"]["reaches_logits"]


@pytest.mark.parametrize("retries", [0, 1])
def test_nor_is_one_whose_error_the_caller_caught(folder, tmp_path, retries):
    model = load(folder)
    with lockstep.record(model, tmp_path):
        failing = model.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0)
        with failing, pytest.raises(ZeroDivisionError):
            model(torch.tensor([[1, 2]]))
        for _ in range(retries):
            model(torch.tensor([[1, 2]]))
    with pytest.raises(lockstep.CouldNotJudge, match="did not finish"):
        lockstep.check(tmp_path)


def test_a_call_of_the_decoder_alone_is_a_whole_pass(folder, tmp_path):
    model = load(folder)
    with lockstep.record(model, tmp_path):
        model.model(torch.tensor([[1, 2]]))
    assert lockstep.check(tmp_path)["verdict"] == "pass"


def test_the_package_says_what_went_wrong(folder, tmp_path):
    model = load(folder)
    with (
        pytest.raises(ValueError, match="needs input_ids"),
        lockstep.record(model, tmp_path / "two"),
    ):
        model()
    with pytest.raises(lockstep.CouldNotJudge, match="tokens.npy is missing"):
        lockstep.check(tmp_path / "two")
    with pytest.raises(FileExistsError), lockstep.record(model, tmp_path / "two"):
        pass
    model.model.layers[2].self_attn.scaling = 0.26
    with pytest.raises(AssertionError, match="DIVERGED at layer 2, attn_scores"):
        lockstep.assert_agrees(run_recorded(model, TOKENS, tmp_path))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_out_to_2048_positions(tmp_path, precision, attention):
    model = load(
        make_model(tmp_path / "m", "--layers", 1, "--heads", 2), DTYPES[precision], attention
    )
    dump = run_recorded(
        model, (TOKENS * 43)[:2048], tmp_path, [1954, 64, 28, 1, 1], skip=["attn_probs"]
    )
    assert passes("check", dump)["coverage"]["omitted"][-1] == "layers/0/attn_probs"


def test_no_alarm_against_a_golden(folder, gguf, tmp_path):
    output("golden", gguf, "--tokens", listed(TOKENS), "-o", tmp_path / "golden.h5")
    for dtype in DTYPES.values():
        for attention in ("eager", "sdpa"):
            dump = run_recorded(load(folder, dtype, attention), TOKENS, tmp_path, [40, 7, 1])
            assert passes("diff", tmp_path / "golden.h5", dump, "--no-replay")["method"] == "golden"


def test_the_example(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(folder)])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "check_transformers.py")
    assert "agrees" in capsys.readouterr().out
