import json

import numpy as np
import pytest

from tests.support import traces
from tests.support.families import RECIPES
from tests.support.program import (
    first,
    judge,
    listed,
    make_model,
    output,
    passes,
    place,
    record,
    refusal,
)

CACHES = ["f32", "f16", "bf16", "q8_0", "q4_0", "mixed"]
MIXED = ("--kv", "mixed", "--kv-window", 5, "--kv-threshold", 12, "--kv-group", 4)
SHORT = ("--tokens", listed(range(3, 43)), "--steps", "14,9,1")


def cache(name):
    return (*(MIXED if name == "mixed" else ("--kv", name)), *SHORT)


def failing(*arguments):
    verdict = judge("invariants", *arguments)
    assert len(verdict["invariants"]) == 10
    return {one["name"]: one["first"] for one in verdict["invariants"] if not one["holds"]}


@pytest.mark.parametrize("name", CACHES)
def test_replay_stays_as_sharp_with_any_cache(gguf, name):
    verdict = passes("verify", gguf, *cache(name))
    assert (verdict["numerics"]["kv"], verdict["coverage"]["unjudged"]) == (name, [])
    assert (verdict["drift"]["logits"]["relative"] > 1e-4) == (name != "f32")
    passes("verify", gguf, *cache(name), "--precision", "bf16")
    for site in ("attn_scores", "attn_context"):
        assert place(
            first("verify", gguf, *cache(name), "--inject", f"attn-scale=0.2501@2:{site}")
        ) == (2, site)
    assert place(first("verify", gguf, *cache(name), "--inject", "cache-stride@1")) == (
        1,
        "attn_scores",
    )


@pytest.mark.parametrize("name", CACHES[1:])
def test_a_span_through_a_rounded_cache_raises_no_alarm(gguf, name):
    passes("verify", gguf, *cache(name), "--sites", "layer_out")
    assert (
        first("verify", gguf, *cache(name), "--sites", "layer_out", "--inject", "gqa-mapping@2")[
            "layer"
        ]
        == 2
    )


@pytest.mark.parametrize("name", CACHES[1:])
def test_a_cache_that_is_coarser_than_stated_is_found(gguf, tmp_path, name):
    trace = record(gguf, tmp_path / "t.h5", *cache(name))
    assert place(first("check", trace, "--kv", "f32")) == (0, "attn_scores")


def test_blocks_follow_the_order_of_the_engine_that_ran(tmp_path):
    forms = [
        make_model(tmp_path / name, "--head-dim", 64, "--layers", 1) for name in ("m", "m.gguf")
    ]
    for ran, judged in (forms, forms[::-1]):
        passes("check", record(ran, tmp_path / "t.h5", "--kv", "q4_0"), "--model", judged)


def test_replay_follows_the_recorded_events(gguf, tmp_path):
    options = ("--kv-keys", "q4_0", "--kv-values", "q8_0", "--kv-layers", "1,3")
    trace = record(gguf, tmp_path / "t.h5", *cache("mixed"), *options)
    passes("check", trace)
    with traces.editing(trace) as (arrays, _):
        events = arrays["events/quantizations"]
        assert events[:5].tolist() == [
            [1, 0, 0, 4],
            [1, 0, 4, 8],
            [2, 0, 8, 12],
            [2, 0, 12, 16],
            [4, 0, 16, 20],
        ]
        events[4, 0] += 1
    found = first("check", trace)
    assert (place(found), found["step"], found["wrong_rows"]) == ((1, "attn_scores"), 4, 1)


def test_the_built_in_input_crosses_several_events():
    assert "quantised and then read: 5" in passes("verify", "--kv", "mixed")["notes"][0]


def test_a_stale_cache_is_placed(gguf):
    found = first("verify", gguf, "--inject", "cache-stale@2")
    assert (place(found), found["position"]) == ((2, "attn_scores"), 0)


def test_wrong_tokens_and_positions_are_placed(gguf):
    found = first("verify", gguf, "--tokens", "5,6,7,8,9", "--inject", "token-repeated=3")
    assert (found["site"], found["position"], found["expected"], found["actual"]) == (
        "tokens",
        3,
        8,
        7,
    )
    found = first("verify", gguf, "--inject", "positions-gap=28")
    assert (found["site"], found["expected"], found["actual"], found["step"]) == (
        "positions",
        28,
        29,
        1,
    )


@pytest.mark.parametrize("name", CACHES)
def test_the_invariants_hold(gguf, name):
    assert failing(gguf, *cache(name)) == {}


@pytest.mark.parametrize(
    "arguments",
    [
        ("--precision", "bf16", "-n", 3),
        ("--isa", "portable"),
        ("--kv", "mixed", "--kv-budget", 0.1),
        ("--tokens", "1,2"),
    ],
)
def test_the_invariants_hold_with_a_window(tmp_path, arguments):
    assert failing(make_model(tmp_path / "m", *RECIPES["gemma2"], "--layers", 2), *arguments) == {}


def test_only_a_reset_shows_a_stale_cache(gguf):
    failures = failing(gguf, "--inject", "cache-stale@1")
    assert {name: place(found) for name, found in failures.items()} == {"reset": (1, "attn_scores")}


def test_one_prefill_hides_positions_that_restart(gguf):
    failures = failing(gguf, "--inject", "rope-position-restart@3")
    assert {name: place(found) for name, found in failures.items()} == dict.fromkeys(
        ("chunks", "decode", "rollback", "sequences"), (3, "q_rope")
    )


@pytest.mark.parametrize("name", CACHES)
def test_nan_in_unused_slots_shows_an_overread(gguf, name):
    found = failing(gguf, *cache(name), "--inject", "cache-overread@2")["nan-slots"]
    assert (place(found), found["actual"]) == ((2, "attn_probs"), "nan")


def test_the_cache_report(gguf, tmp_path):
    options = (*cache("mixed")[2:], "--kv-layers", 2)
    report = json.loads(output("cache-report", gguf, *options, "--json", "-"))
    caches = {one["name"]: one for one in report["caches"]}
    per_token = {"f32": 256, "f16": 128, "bf16": 128, "q8_0": 68, "q4_0": 36}
    assert {name: caches[name]["bytes"] for name in per_token} == {
        name: 40 * 4 * 2 * size for name, size in per_token.items()
    }
    assert (
        0
        == caches["f32"]["kl_mean"]
        < caches["f16"]["kl_mean"]
        < caches["q8_0"]["kl_mean"]
        < caches["q4_0"]["kl_mean"]
    )

    arrays = traces.read(record(gguf, tmp_path / "t.h5", *cache("q4_0")))
    logits = arrays["logits"][:-1].astype(float)
    surprise = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(39), arrays["tokens"][1:]]
    assert caches["q4_0"]["perplexity"] == pytest.approx(np.exp(surprise.mean()))

    layers = caches["mixed q8_0/q4_0"]["layers"]
    assert [layer["cold_tokens"] for layer in layers] == [0, 0, 32, 0]
    assert [layer["error"] > 0.01 for layer in layers] == [False, False, True, False]
    text = output("cache-report", gguf, *options, "--kv", "mixed", "--kv-budget", 0.001)
    assert "layers 2 (" in text and "over its budget" in text


def test_caches_that_cannot_be_had(gguf, tmp_path):
    narrow = make_model(tmp_path / "m.gguf", "--head-dim", 6)
    assert "blocks of 32" in refusal("verify", narrow, "--kv", "q8_0")
    assert "need --kv mixed" in refusal("verify", gguf, "--kv-window", 8)
    assert "group" in refusal("verify", gguf, "--kv", "mixed", "--kv-group", 0)
    assert "the last is 3" in refusal("verify", gguf, "--kv", "mixed", "--kv-layers", 4)
    assert "optimised backend" in refusal(
        "generate", gguf, "--tokens", 1, "--backend", "reference", "--kv", "f16"
    )
