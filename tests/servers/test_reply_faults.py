"""Each fault that can be planted, seen through nothing but the logprobs of an f32 run."""

import json

import pytest

from scripts.fault_matrix import MODELS, ONLY_IN_GGUF, PLANS
from scripts.reply_faults import reply_with
from tests.support.program import first, listed, make_model

TOKENS = listed((index * 37 + 5) % 251 for index in range(48))
# A shift of all positions changes no score, and the other two need what one reply cannot have.
UNSEEN = ("rope-position-offset", "mask-offset", "cache-stale")
# NaN says nothing of its source, and a wrong layer is tried only if it is always layer 0.
UNNAMED = ("softmax-unstable", "weight-wrong-layer")
FAULTS = [name for name, (sites, _) in PLANS.items() if sites[0] not in ("tokens", "positions")]


@pytest.mark.parametrize("fault", [name for name in FAULTS if name not in UNSEEN])
def test_is_named(tmp_path, fault):
    kind = PLANS[fault][1]
    model = make_model(
        tmp_path / ("m.gguf" if kind == ONLY_IN_GGUF else "m"), *MODELS[kind].split()
    )
    reply = reply_with(fault, model, tmp_path, "--tokens", TOKENS)
    (tmp_path / "r.jsonl").write_text(json.dumps(reply))
    found = first(
        "check", tmp_path / "r.jsonl", "--model", model, "--precision", "f32", "--kv", "f32"
    )
    assert found["cause"] == (None if fault in UNNAMED else fault), found["candidates"]
