"""Trained weights: a few runs of scripts/clean_survey.py, and faults that only the logits show."""

import re

import pytest

from tests.support.llama_cpp import on_each_build
from tests.support.program import first, judge, listed, passes

pytest.importorskip("torch")
pytest.importorskip("transformers")

from scripts import clean_survey as survey  # noqa: E402


@pytest.mark.parametrize(
    ("model", "engine", "variant", "text"),
    [
        ("smollm2", "transformers", "bfloat16-sdpa", "chat"),
        ("gpt2", "transformers", "float16-eager", "prose"),
        ("smollm2", "mlx-lm", "bfloat16", "short"),
    ],
)
def test_a_python_engine_passes(request, tmp_path, model, engine, variant, text):
    pytest.importorskip("mlx_lm" if engine == "mlx-lm" else engine)
    folder = request.getfixturevalue(model)
    survey.ENGINES[engine][0](folder, variant, survey.ids_of(folder, text), tmp_path)
    sees = [passes("check", tmp_path, *one)["coverage"]["sees"] for one in survey.SITES.values()]
    assert sees == sorted(sees)


@on_each_build
@pytest.mark.parametrize(
    ("variant", "text"), [("F16", "short"), ("F16", "chat"), ("Q4_K_M", "code")]
)
def test_llama_cpp_passes(smollm2, smollm2_quantised, tmp_path, variant, text):
    f16 = smollm2_quantised("Q4_K_M").with_stem("f16")
    survey.under_llama_cpp(f16, variant, survey.ids_of(smollm2, text), tmp_path)
    for sites in survey.SITES.values():
        passes("check", tmp_path, *sites)
    assert passes("check", tmp_path, "--model", smollm2)["claim"] == "model"


def test_a_rope_base_that_is_30_percent_too_small_shows_in_bf16_logits(smollm2):
    job = ("verify", smollm2, "--precision", "bf16", "--sites", "logits")
    job += ("--tokens", listed(survey.ids_of(smollm2, "prose")))
    verdict = judge(*job, "--inject", "rope-theta=70000")
    assert (verdict["verdict"], verdict["first"]["pooled"]) == ("diverged", True)
    fitted = re.search(r"RoPE's base were about (\S+)", verdict["notes"][0])
    assert float(fitted[1]) == pytest.approx(0.7, abs=0.05)
    assert first(*job, "--inject", "attn-scale=0.13")["site"] == "logits"
