"""Settings as other programs write them, or leave them out."""

import json
import math

import numpy as np
import pytest

pytest.importorskip("gguf")

from tests.support import traces  # noqa: E402
from tests.support.families import RECIPES, YARN, configure  # noqa: E402
from tests.support.gguf_files import rewrite  # noqa: E402
from tests.support.manifests import one_block  # noqa: E402
from tests.support.program import ids, judge, make_model, passes, record, refusal  # noqa: E402

USUAL_MAGNITUDE = 1 + 0.1 * math.log(4)


def restated(model, architecture, settings, tensors=()):
    keys = {f"{architecture}.{name}": value for name, value in settings.items()}
    return rewrite(model, model.with_stem("restated"), keys, tensors)


def config_of(model):
    trace = record(model, model.with_suffix(".h5"), "--tokens", 1)
    return json.loads(traces.attributes(trace)["config"])


@pytest.mark.parametrize(
    "settings",
    [
        {"attention.head_dim": 16, "attention.layer_norm_epsilon": 0.5},
        {"use_parallel_residual": True, "pooling_type": 3, "classifier.output_labels": ["yes"]},
        {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_attn_factor": 0.5},
        # Some of what llama.cpp saves with any model.
        {
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "expert_feed_forward_length": 0,
            "expert_group_scale": 0.05,
            "ssm.state_size": 0,
            "logit_scale": 0.0,
            "attention.clamp_kqv": 0.0,
            "attention.key_length_swa": 16,
            "rope.dimension_sections": [0, 0, 0, 0],
            "rope.freq_base_swa": 5.0,
            "rope.scaling.yarn_ext_factor": -1.0,
        },
    ],
)
def test_harmless_settings_change_nothing(tmp_path, settings):
    model = make_model(tmp_path / "m.gguf")
    assert config_of(restated(model, "llama", settings)) == config_of(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention.head_dim", 32),
        ("logit_scale", 0.5),
        ("rope.dimension_sections", [0, 4, 4, 0]),
        ("rope.local.freq_base", 500.0),
        ("uses_rope", False),
        ("norm_kind", "layer"),
    ],
)
def test_a_setting_that_may_matter_is_refused(tmp_path, name, value):
    message = refusal("verify", restated(make_model(tmp_path / "m.gguf"), "llama", {name: value}))
    assert f"'llama.{name}'" in message
    assert "--allow-unknown-settings" in message


def test_gemma2_has_its_caps_and_window_by_default(tmp_path):
    model = make_model(tmp_path / "m.gguf", *RECIPES["gemma2"])
    absent = ["attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"]
    config = config_of(restated(model, "gemma2", dict.fromkeys(absent)))
    assert (config["score_cap"], config["logit_cap"], config["window"]) == (50, 30, 4096)


@pytest.mark.parametrize(
    ("name", "value", "magnitude"),
    [
        ("attn_factor", 0.8782488562869419, USUAL_MAGNITUDE),  # DeepSeek-R1-0528-Qwen3-8B
        ("attn_factor", 1.0, USUAL_MAGNITUDE),
        ("attention_factor", USUAL_MAGNITUDE, USUAL_MAGNITUDE),
    ],
)
def test_yarn_has_one_magnitude_in_both_formats(tmp_path, name, value, magnitude):
    recipe = ("--family", "qwen3", *YARN)
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    folder = configure(make_model(tmp_path / "m", *recipe), rope_scaling=scaling | {name: value})
    model = make_model(tmp_path / "m.gguf", *recipe)
    model = restated(model, "qwen3", {"rope.scaling.yarn_attn_factor": value})
    assert config_of(model).get("rope_scaling_magnitude", 1) == pytest.approx(magnitude)
    assert judge("diff-models", folder, model)["findings"] == []


GEMMA3 = ("--family", "gemma3_text", "--hidden", 32, "--heads", 2, "--kv-heads", 1, "--ffn", 32)


@pytest.mark.parametrize(
    ("layers", "context", "scaling"),
    [(34, 131072, "linear"), (34, 8192, "linear"), (7, 131072, "linear"), (26, 32768, "none")],
)
def test_ollamas_gemma3_with_an_image_encoder(tmp_path, layers, context, scaling):
    model = make_model(
        tmp_path / "m.gguf",
        *(*GEMMA3, "--layers", layers, "--context", context, "--norm-eps", 1e-6),
        *("--rope-theta", 1e6, "--rope-scaling", scaling),
        *(("--rope-factor", 8) if scaling == "linear" else ()),
    )
    rope = ["freq_base", "freq_base_swa", "dimension_count", "scaling.type", "scaling.factor"]
    settings = dict.fromkeys(["attention.layer_norm_rms_epsilon", *(f"rope.{key}" for key in rope)])
    settings |= {"vision.block_count": 1, "vision.patch_size": 2, "mm.tokens_per_image": 4}
    tensors = {
        "v.patch_embedding.weight": np.ones((8, 3, 2, 2), np.float16),
        "mm.mm_input_projection.weight": np.ones((8, 32), np.float32),
    }
    ollamas = restated(model, "gemma3", settings, tensors)
    assert config_of(ollamas) == config_of(model)

    unspaced = rewrite(model, tmp_path / "u.gguf", {"tokenizer.ggml.add_space_prefix": False})
    assert judge("diff-models", unspaced, ollamas)["findings"] == []
    assert ids("tokenize", ollamas, "--prompt", "the") != ids("tokenize", model, "--prompt", "the")


@pytest.mark.parametrize("base", ["rope.global.freq_base", "rope.freq_base"])
def test_ollamas_names_for_rope_settings(tmp_path, base):
    model = make_model(tmp_path / "m.gguf", *GEMMA3, *YARN)
    settings = {"rope.freq_base": None, "rope.freq_base_swa": None} | {
        base: 7000.0,
        "rope.local.freq_base": 300.0,
        "rope.scaling.beta_fast": 64.0,
        "rope.scaling.beta_slow": 2.0,
        "rope.scaling.extrapolation_factor": 1.0,
    }
    config = config_of(restated(model, "gemma3", settings))
    assert (config["rope_theta"], config["window_rope_theta"]) == (7000, 300)
    assert config["rope_scaling_wavelengths"] == [128 / 64, 128 / 2]


def test_another_file_is_not_given_ollamas_scaling(tmp_path):
    model = make_model(tmp_path / "m.gguf", *GEMMA3, "--layers", 34, "--context", 131072)
    assert "rope_scaling" not in config_of(model)


def test_an_unknown_setting_can_be_passed_over(tmp_path):
    source = make_model(tmp_path / "m.gguf", "--layers", 1)
    model, go_on = restated(source, "llama", {"attention.twist": 2.0}), "--allow-unknown-settings"
    assert go_on in refusal("verify", model)
    trace = record(model, tmp_path / "t.h5", go_on)
    for command in (("verify", model), ("check", trace), ("diff", trace, trace)):
        assert any("llama.attention.twist" in note for note in passes(*command, go_on)["notes"])
    assert judge("diff-models", source, model, go_on)["findings"] == []
    assert judge("gate", one_block(tmp_path, model))["verdict"] == "error"
    passes("gate", one_block(tmp_path, model, allow="unknown-settings"))
