"""The ids that the user receives must be a path that the target's logits and settings allow."""

import json

import numpy as np
import pytest

from tests.support.described import tiny
from tests.support.program import first, make_model, output, passes, trusted
from tests.support.transformers_runs import TOKENS, load, lockstep, torch, transformers

PROMPT = [*TOKENS[:5], *TOKENS[:5], TOKENS[0]]
SAMPLING = {"do_sample": True, "top_k": 3}


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("draft") / "m", "--layers", 1, "--seed", 3)


def generated(model, dump, prompts=(PROMPT,), **settings):
    torch.manual_seed(0)
    with lockstep.record(model, dump):
        ids = model.generate(
            torch.tensor(prompts), **{"max_new_tokens": 12, "pad_token_id": 0} | settings
        )
    return dump, ids[0, len(prompts[0]) :].tolist()


def received(dump):
    """By the first reply that meta.json lists."""
    ids = []
    for step, row in json.loads((dump / "meta.json").read_text())["generations"][0]["rows"]:
        sampled = np.load(dump / f"step{step}" / "sampled.npy")
        ids.append(int(sampled[row if len(sampled) > 1 else 0]))
    return ids


def processors_for(reply):
    """Settings that each change a greedy reply, by the class that applies them."""
    return {
        "RepetitionPenaltyLogitsProcessor": {"repetition_penalty": 0.3},
        "NoRepeatNGramLogitsProcessor": {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3},
        "SequenceBiasLogitsProcessor": {"sequence_bias": [[[reply[0], 77], 30.0], [[9], 0.5]]},
        "NoBadWordsLogitsProcessor": {"bad_words_ids": [reply[1:3]]},
        "SuppressTokensLogitsProcessor": {"suppress_tokens": reply[2:4]},
        "SuppressTokensAtBeginLogitsProcessor": {"begin_suppress_tokens": reply[:1]},
        "MinLengthLogitsProcessor": {"min_length": len(PROMPT) + 5, "eos_token_id": reply[1]},
    }


@pytest.mark.parametrize("kind", processors_for([0, 0]))
def test_a_penalty_bias_or_ban_is_reproduced(folder, tmp_path, monkeypatch, kind):
    model = load(folder)
    settings = processors_for(generated(model, tmp_path / "plain")[1])[kind]
    assert trusted("check", generated(model, tmp_path / "right", **settings)[0]) == ""
    idle = lambda _, input_ids, scores: scores  # noqa: E731
    monkeypatch.setattr(getattr(transformers, kind), "__call__", idle)
    wrong = generated(model, tmp_path / "wrong", **settings)[0]
    assert first("check", wrong)["cause"] == "sampled-impossible"


class Reversing(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.flip(-1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"min_new_tokens": 6, "eos_token_id": 2}, ""),
        ({"repetition_penalty": 1.3}, ""),
        ({"logits_processor": [Reversing()]}, "the scores from Reversing()"),
        (
            {"logits_processor": [Reversing()], "prompt_lookup_num_tokens": 2},
            "the scores from Reversing()",
        ),
        (
            {"guidance_scale": 1.5},
            "the scores from UnbatchedClassifierFreeGuidanceLogitsProcessor()",
        ),
        ({"use_cache": False}, ""),
    ],
    ids=["min_new_tokens", "penalty", "opaque", "opaque with drafts", "guidance", "no cache"],
)
def test_a_sampler_behind_any_processor_is_judged(folder, tmp_path, monkeypatch, settings, words):
    model = load(folder)
    dump, ids = generated(model, tmp_path / "right", **SAMPLING, **settings)
    assert (trusted("check", dump), received(dump)) == (words, ids)
    output("export", dump, "-o", tmp_path / "trace.h5")
    output("export", tmp_path / "trace.h5", "-o", tmp_path / "again")
    assert trusted("check", tmp_path / "again") == words
    monkeypatch.setattr(torch, "multinomial", lambda chances, **_: chances.argmin(-1, True))
    assert (
        first("check", generated(model, tmp_path / "wrong", **SAMPLING, **settings)[0])["site"]
        == "tokens"
    )


def test_choices_that_are_each_allowed_but_too_unlikely_together(folder, tmp_path, monkeypatch):
    model, settings = load(folder), {"do_sample": True, "top_k": 20}
    passes("check", generated(model, tmp_path / "right", **settings, max_new_tokens=60)[0])
    monkeypatch.setattr(torch, "multinomial", lambda chances, **_: chances.topk(20).indices[:, -1:])
    wrong = generated(model, tmp_path / "wrong", **settings, max_new_tokens=60)[0]
    assert "so unlikely" in first("check", wrong)["diagnosis"]["evidence"]


@pytest.mark.parametrize("settings", [{}, SAMPLING], ids=["greedy", "sampling"])
@pytest.mark.parametrize("assistant", ["lookup", "another model", "a twin"])
def test_speculation(folder, draft, tmp_path, assistant, settings):
    model = load(folder)
    if assistant == "lookup":
        settings = settings | {"prompt_lookup_num_tokens": 3}
    else:
        settings = settings | {"assistant_model": load(folder if assistant == "a twin" else draft)}
    dump, ids = generated(model, tmp_path / "right", **settings)
    assert (trusted("check", dump), received(dump)) == ("", ids)


def test_drafts_that_stay_in_the_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.DynamicCache, "crop", lambda *_: None)
    dump = generated(load(folder), tmp_path, prompt_lookup_num_tokens=3)[0]
    assert first("check", dump)["site"] in ("tokens", "positions")


def test_what_generate_returns_counts(folder, tmp_path, monkeypatch):
    model = load(folder)
    loop = type(model)._sample

    def off_by_one(*arguments, **named):
        ids = loop(*arguments, **named).clone()
        ids[:, -1] += 1
        return ids

    monkeypatch.setattr(type(model), "_sample", off_by_one)
    assert first("check", generated(model, tmp_path)[0])["cause"] == "sampled-impossible"


def test_each_call_has_its_own_settings(folder, tmp_path):
    model, cache = load(folder), transformers.DynamicCache()
    with lockstep.record(model, tmp_path):
        ids = model.generate(torch.tensor([PROMPT]), past_key_values=cache, max_new_tokens=3)
        ids[:, -1] = 7  # the caller need not go on from the last id
        model.generate(ids, past_key_values=cache, max_new_tokens=9, do_sample=True, top_k=0)
    assert trusted("check", tmp_path) == ""


def in_mlx(folder, **settings):
    return pytest.importorskip("mlx_lm.utils").load_model(folder, model_config=settings)[0]


def mlx_reply(model, folder, dump, draft_model=None, **settings):
    mx, loops = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.generate")
    loop = loops.speculative_generate_step if draft_model else loops.generate_step
    models = (model, draft_model) if draft_model else (model,)
    mx.random.seed(0)
    with lockstep.record(model, dump, source=folder):
        ids = [one[0] for one in loop(mx.array(PROMPT), *models, max_tokens=12, **settings)]
    assert received(dump) == ids
    return dump


@pytest.mark.parametrize("speculates", [False, True], ids=["plain", "speculative"])
def test_mlx_lm(folder, draft, tmp_path, monkeypatch, speculates):
    tools, model = pytest.importorskip("mlx_lm.sample_utils"), in_mlx(folder)
    drafts = in_mlx(draft) if speculates else None
    assert trusted("check", mlx_reply(model, folder, tmp_path / "greedy", drafts)) == ""
    settings = {
        "sampler": tools.make_sampler(0.7, top_p=0.9, top_k=3),
        "logits_processors": tools.make_logits_processors({9: 2.0}, 0.5, 4, 0.4, 6, 0.3, 8),
    }
    words = trusted("check", mlx_reply(model, folder, tmp_path / "right", drafts, **settings))
    assert words == ("the scores from logits_processors" if speculates else "")
    own = mlx_reply(model, folder, tmp_path / "own", drafts, sampler=lambda x: x.argmin(-1))
    assert trusted("check", own) == "the sampler (a function of its own)"
    monkeypatch.setattr(tools, "categorical_sampling", lambda x, _: x.argmin(-1))
    wrong = mlx_reply(model, folder, tmp_path / "wrong", drafts, **settings)
    assert first("check", wrong)["cause"] == "sampled-impossible"


def test_mlx_lm_leaves_drafts_in_a_full_sliding_cache(tmp_path):
    layers = ["sliding_attention", "full_attention"] * 2
    subject = tiny("gemma3_text", tmp_path, layer_types=layers, query_pre_attn_scalar=16)
    model = in_mlx(subject.folder, sliding_window_pattern=2)
    small = make_model(tmp_path / "draft", "--layers", 1, "--vocab", 320)
    passes("check", mlx_reply(model, subject.folder, tmp_path / "plain"))
    drafted = mlx_reply(model, subject.folder, tmp_path / "drafted", in_mlx(small))
    assert first("check", drafted)["cause"] == "token-not-fed"


def test_mlx_lm_is_left_as_it_was_and_its_caches_are_told_apart(folder, tmp_path):
    mx, loops = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.generate")
    model, code = in_mlx(folder), loops.generate_step.__code__
    with lockstep.record(model, tmp_path, source=folder):
        streams = [
            loops.generate_step(mx.array(ids), model, max_tokens=3) for ids in (PROMPT, TOKENS[:4])
        ]
        assert len([*zip(*streams, strict=True)]) == 3
    assert (trusted("check", tmp_path), loops.generate_step.__code__) == ("", code)
