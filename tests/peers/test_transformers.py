"""Holds the reference to transformers site by site, and replay to transformers' own rounding."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.support import traces  # noqa: E402
from tests.support.families import RECIPES, YARN, configure  # noqa: E402
from tests.support.program import ids, listed, make_model, passes, record  # noqa: E402
from tests.support.transformers_sites import record_sites  # noqa: E402

TOKENS = [(index * 37 + 5) % 251 for index in range(48)]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def sites_of(folder, tokens, dtype, attention="eager"):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return record_sites(load(folder, dtype=dtype, attn_implementation=attention), tokens)


def assert_reference_matches(folder, tokens, tmp_path):
    job = ("--tokens", listed(tokens), "--backend", "reference", "--float64")
    ours = traces.read(record(folder, tmp_path / "t.h5", *job))
    theirs = sites_of(folder, tokens, torch.float64)
    assert set(ours) == {*theirs, *traces.ROW_COLUMNS}
    for name, values in theirs.items():
        # Even in f64, transformers computes norms, RoPE angles and softmax in f32.
        assert ours[name].shape == values.shape
        error = np.abs(ours[name] - values).reshape(len(tokens), -1).max(axis=1)
        assert (error <= 3e-5 * np.abs(values).reshape(len(tokens), -1).max(axis=1)).all(), name


def assert_no_alarm(folder, tokens, precision, attention, tmp_path):
    sites = sites_of(folder, tokens, DTYPES[precision], attention)
    trace = traces.write(tmp_path / "t.h5", {**traces.one_step(tokens), **sites})
    verdict = passes("check", trace, "--model", folder)
    assert verdict["numerics"]["precision"] == precision
    assert verdict["coverage"]["missing"] == []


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


def test_the_language_model_of_a_multimodal_gemma3(tmp_path):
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
    traces_of = [record(tmp_path / name, tmp_path / f"{name}.h5") for name in ("text", "both")]
    passes("diff", *traces_of, "--exact")


def test_reference_on_stories(stories, tmp_path):
    assert_reference_matches(stories / "hf", TOKENS, tmp_path)


def test_reference_on_smollm2(smollm2, chat, tmp_path):
    assert_reference_matches(smollm2, chat, tmp_path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_on_a_random_model(folder, tmp_path, precision, attention):
    assert_no_alarm(folder, TOKENS, precision, attention, tmp_path)


@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm_on_smollm2(smollm2, chat, tmp_path, precision):
    assert_no_alarm(smollm2, chat, precision, "eager", tmp_path)
