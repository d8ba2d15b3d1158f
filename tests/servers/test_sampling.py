import json

import numpy as np
import pytest

from tests.support.program import first, judge, listed, output, passes, record, refusal, trusted


@pytest.fixture
def dump(gguf, tmp_path):
    """One step, and a second that is fed id 9."""
    trace = record(gguf, tmp_path / "trace.h5", "--tokens", "5,6,7,9", "--steps", "3,1")
    output("export", trace, "-o", tmp_path / "dump")
    return tmp_path / "dump"


def choose(dump, settings, token, step=1):
    meta = json.loads((dump / "meta.json").read_text())
    (dump / "meta.json").write_text(json.dumps(meta | {"sampling": settings}))
    np.save(dump / f"step{step}" / "sampled.npy", [token])
    return dump


def ranked(dump, temperature=1.0):
    """The ids from the likeliest on, and their probabilities."""
    logits = np.load(dump / "step1" / "logits.npy")[-1].astype(float) / temperature
    order = np.argsort(-logits)
    weights = np.exp(logits[order] - logits.max())
    return order, weights / weights.sum()


@pytest.mark.parametrize("key", ["top_k", "top_p", "min_p"])
@pytest.mark.parametrize("is_last", [False, True], ids=["temperature first", "temperature last"])
def test_a_cut_is_sharp(dump, key, is_last):
    order, chances = ranked(dump, 1 if is_last else 0.7)
    keeping_five = {
        "top_k": 5,
        "top_p": chances[:4].sum() + chances[4] / 2,
        "min_p": (chances[4] + chances[5]) / 2 / chances[0],
    }
    settings = {"temperature": 0.7, key: keeping_five[key], "temperature_last": is_last}
    passes("check", choose(dump, settings, order[4]))
    finding = first("check", choose(dump, settings, order[5]))
    assert (finding["site"], finding["cause"]) == ("tokens", "sampled-impossible")
    assert key in finding["diagnosis"]["evidence"]


def test_sglang_penalises_only_the_reply_and_then_adds_biases(dump):
    logits = np.load(dump / "step1" / "logits.npy")[-1].astype(float)
    # Id 5 is in the prompt. Its bias puts it on top, unless a penalty comes after that.
    settings = {
        "temperature": 0,
        "repetition_penalty": 2,
        "logit_bias": {5: logits.max() - logits[5] + 0.5},
    }
    assert first("check", choose(dump, settings, 5))["cause"] == "sampled-impossible"
    passes("check", choose(dump, settings | {"repetition_of_reply": True}, 5))


def test_greedy_and_negligible_ids(dump):
    order, chances = ranked(dump, 0.2)
    passes("check", choose(dump, {"temperature": 0}, order[0]))
    assert (
        first("check", choose(dump, {"temperature": 0}, order[1]))["cause"] == "sampled-impossible"
    )
    rare = np.count_nonzero(chances[::-1].cumsum()[::-1] > 1e-6)
    passes("check", choose(dump, {"temperature": 0.2}, order[rare - 1]))
    assert (
        judge("check", choose(dump, {"temperature": 0.2}, order[rare + 1]))["verdict"] == "diverged"
    )


@pytest.mark.parametrize(
    "more",
    [
        {"max_tokens": 16},
        {"repetition_penalty": 1.0},
        {"typical_p": 1, "grammar": None},
        {"min_tokens": 4},
        {"ignore_eos": True},
        {"presence_penalty": 0.1, "logit_bias": {"7": -1}},
    ],
    ids=str,
)
def test_no_usual_setting_hides_a_wrong_choice(dump, more):
    order, settings = ranked(dump)[0], {"temperature": 0} | more
    passes("check", choose(dump, settings, order[0]))
    assert first("check", choose(dump, settings, order[300]))["site"] == "tokens"


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ({"presence_penalty": -99}, 9),
        ({"frequency_penalty": -99, "frequency_context_size": 1}, 9),
        ({"logit_bias": [[40, 99], [41, False]]}, 40),
        ({"allowed_token_ids": [33]}, 33),
    ],
    ids=str,
)
def test_the_settings_of_servers(dump, settings, winner):
    # The bias makes the first step choose the id that the second is fed.
    settings = settings | {"temperature": 0, "sequence_bias": [[[7, 9], 999]]}
    np.save(dump / "step0" / "sampled.npy", [-1 if "allowed_token_ids" in settings else 9])
    assert trusted("check", choose(dump, settings, winner)) == ""
    assert first("check", choose(dump, settings, ranked(dump)[0][0]))["step"] == 1


def test_an_unknown_setting_is_refused_unless_the_scores_are_there(dump):
    np.save(dump / "step0" / "sampled.npy", [-1])
    last = ranked(dump)[0][-1]
    assert "'mirostat'" in refusal("check", choose(dump, {"temperature": 0, "mirostat": 2}, last))
    np.save(dump / "step1" / "sampled.scores.npy", -np.load(dump / "step1" / "logits.npy"))
    assert trusted("check", dump) == "the scores from mirostat"
    assert first("check", choose(dump, {"temperature": 0, "mirostat": 2}, 0))["site"] == "tokens"


def test_a_sampler_that_cannot_be_followed_is_trusted(dump):
    assert trusted("check", choose(dump, {"beam_search": True}, 0)) == "the sampler (beam_search)"
    assert "not recorded" in trusted("check", choose(dump, {"temperature": 0}, ranked(dump)[0][0]))


@pytest.mark.parametrize(
    ("kept", "fed", "is_right"), [(4, 20, True), (4, 21, False), (6, 22, False)]
)
def test_rejected_drafts(gguf, tmp_path, kept, fed, is_right):
    """The second step chooses 20 after its first row, and so rejects its drafts, 10 and 11."""
    ids = [5, 6, 7, 9, 10, 11]
    for name, tokens, steps in (("dump", ids, "3"), ("on", [*ids[:kept], fed], f"{kept},1")):
        trace = record(
            gguf,
            tmp_path / f"{name}.h5",
            "--tokens",
            listed(tokens),
            "--steps",
            steps,
            "--sites",
            "layer_out,logits",
        )
        output("export", trace, "-o", tmp_path / name)
    dump = tmp_path / "dump"
    (tmp_path / "on" / "step1").rename(dump / "step2")
    np.save(dump / "step2" / "rewind.npy", [0, kept])
    np.save(dump / "step1" / "sampled.npy", [20, 21, 22])
    choose(dump, {"temperature": 50}, 9, step=0)
    if is_right:
        passes("check", dump, "--tokens", listed([*ids[:4], 20]))
        assert first("check", dump, "--tokens", listed([*ids[:4], 19]))["actual"] == 20
    else:
        assert first("check", dump)["cause"] == "token-not-fed"


def test_the_chosen_id_must_be_fed(dump):
    passes("check", choose(dump, {"temperature": 5}, 9, step=0))
    passes("check", choose(dump, {"temperature": 5}, -1, step=0))
    finding = first("check", choose(dump, {"temperature": 5}, 8, step=0))
    assert (finding["cause"], finding["position"], finding["step"]) == ("token-not-fed", 3, 1)


@pytest.mark.parametrize("settings", [{"top_p": 90}, {"temperature": -1}, {"top_k": "all"}, [1]])
def test_bad_settings_are_refused(dump, settings):
    assert "'sampling'" in refusal("check", choose(dump, settings, 0))


def test_generate_writes_its_settings_and_choices(folder, tmp_path, monkeypatch):
    runs = pytest.importorskip("tests.support.transformers_runs")
    torch, model = runs.torch, runs.load(folder)

    def generated(name, **more):
        torch.manual_seed(0)
        with runs.lockstep.record(model, tmp_path / name):
            ids = torch.tensor([runs.TOKENS[:6], runs.TOKENS[6:12]])
            settings = {"do_sample": True, "temperature": 0.8, "top_k": 4, "max_new_tokens": 8}
            return tmp_path / name, model.generate(ids, pad_token_id=0, **settings, **more)

    dump, ids = generated("right")
    assert passes("check", dump)["notes"] == []
    assert json.loads((dump / "meta.json").read_text())["sampling"] == {
        "temperature": 0.8,
        "top_k": 4,
    }
    assert np.load(dump / "step7" / "sampled.npy").tolist() == ids[:, -1].tolist()
    passes("check", generated("one ends early", eos_token_id=int(ids[0, 7]))[0])
    assert trusted("check", generated("penalty", repetition_penalty=9.0)[0]) == ""

    monkeypatch.setattr(torch, "multinomial", lambda chances, **_: chances.argmax(-1, True).flip(0))
    assert first("check", generated("exchanged")[0])["cause"] == "sampled-impossible"
