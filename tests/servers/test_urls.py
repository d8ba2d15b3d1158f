"""`verify --url` and `--serve`, on a mock API. tests/engines/test_served.py has real servers."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.mock_api import mock_api
from tests.support.program import PROGRAM, first, judge, make_model, passes, place, refusal, run

SMALL = ("-n", 24, "--max-tokens", 64)
KEY = "sk-not/for-reports"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def api(folder):
    with mock_api(folder) as server:
        server.verify = "verify", folder, "--url", server.url, *SMALL
        yield server


def wrong_under(verdict):
    tests = verdict["replies"]["tests"]
    return {one["name"]: one["wrong_from"] for one in tests if one["by"] == "condition"}


def test_a_correct_api_passes_and_its_saved_replies_do_too(api, folder, tmp_path):
    verdict = passes("verify", folder, "--url", api.url + "/v1/", "--out", tmp_path)
    assert verdict["run"]["rows"] == 192
    assert verdict["coverage"]["trusted"] == ["the sampler"]
    assert verdict["numerics"]["source"] == "assumed"
    asked = [body for _, _, body in api.requests if body]
    assert sum(body["max_tokens"] for body in asked) < 220
    assert 250 < max(len(body["prompt"]) for body in asked) <= 256
    again = passes("check", tmp_path / "replies.jsonl", "--model", folder)
    assert again["sites"][0]["ratio"] == pytest.approx(verdict["sites"][0]["ratio"])


def test_it_asks_past_the_window_and_says_where_a_fault_shows(tmp_path):
    model = make_model(tmp_path / "m", "--family", "mistral", "--window", 300)
    with mock_api(model) as api:
        verdict = judge("verify", model, "--url", api.url)
        short = passes("verify", model, "--url", api.url, *SMALL)
    assert verdict["first"]["cause"] == "window-ignored"
    wrong = wrong_under(verdict)
    assert wrong.pop("a prompt past the window") > 300
    assert set(wrong.values()) == {None}
    assert "what lies past the window of 300 tokens" in short["coverage"]["trusted"]


@pytest.mark.parametrize("takes", ["ids", "text"])
def test_an_api_that_gives_only_text_and_short_lists(api, takes):
    api.takes, api.gives_ids, api.longest_top = {takes}, False, 5
    assert "looked up by their text" in passes(*api.verify)["replies"]["assumed"][takes == "text"]
    api.model.theta = 5000
    assert first(*api.verify)["cause"] == "rope-theta"


@pytest.mark.parametrize(
    "respell", [str.lower, lambda text: text.replace("1234", "1243"), lambda text: " " + text]
)
def test_another_tokenizer_is_named(api, respell):
    api.takes, api.respell = {"text"}, respell
    found = first(*api.verify)
    assert (found["site"], found["cause"]) == ("tokens", "tokenizer-differs")


def test_an_api_of_chats_alone_is_held_to_the_template(tmp_path):
    pytest.importorskip("transformers")
    model = make_model(tmp_path / "m")
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }};{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    with mock_api(model) as api:
        api.takes, api.gives_ids, api.template = {"chat"}, False, "{role}: {content};"
        usual = api.prompt_in
        api.prompt_in = lambda body: (
            (ids := usual(body)) and ids[1:]
        )  # a chat gets no BOS of its own
        assert "its tokenizer" in passes("verify", model, "--url", api.url)["coverage"]["trusted"]
        api.template = "[{role}] says {content};"
        assert first("verify", model, "--url", api.url)["cause"] == "template-differs"


def test_a_server_that_goes_on_after_a_stop_id_is_named(api):
    api.stops = False
    assert first(*api.verify)["cause"] == "stop-differs"


def test_one_of_several_models_is_chosen_by_name(api):
    api.names = ["one", "two"]
    assert "--served-name: one, two" in refusal(*api.verify)
    assert "no model 'three'" in refusal(*api.verify, "--served-name", "three")
    passes(*api.verify, "--served-name", "two")
    assert {body["model"] for _, _, body in api.requests if body} == {"two"}


def choice_with(**changes):
    return lambda _, answer: answer | {"choices": [answer["choices"][0] | changes]}


def content_as(change):
    def meddle(handler, answer):
        content = change(answer["choices"][0]["logprobs"]["content"])
        return choice_with(logprobs={"content": content})(handler, answer)

    return meddle


BAD_REPLIES = {
    "it is empty": lambda handler, _: handler.send(200),
    "there are no tokens": lambda *_: {"choices": []},
    "an empty reply": lambda *_: None,
    "was cut off": lambda handler, _: handler.send(200, b'{"choices":', Content_Length=999),
    "truncated JSON": lambda _, answer: json.dumps(answer).encode()[:-9],
    "damaged": lambda *_: b"<html>",
    "larger than the limit": lambda *_: b" " * (17 << 20),
    "nested": lambda *_: b'{"a":' + b"[" * 100000,
    "no logprobs": choice_with(logprobs=None),
    "logprobs for only": content_as(lambda content: content[:1]),
    "were asked for": content_as(lambda content: content * 9),
    "a logprob is null": content_as(lambda content: [one | {"logprob": None} for one in content]),
    "outside the model's vocabulary": content_as(
        lambda content: [one | {"token": "token_id:99999"} for one in content]
    ),
    "cut off after 1 of": lambda handler, answer: (
        content_as(lambda content: content[:1])(handler, answer) | {"usage": None}
    ),
    "status 500: oh dear": lambda handler, _: handler.send(500, b"oh\ndear"),
    "a redirect": lambda handler, _: handler.send(307, Location="/elsewhere"),
    "asks to wait 9999 s": lambda handler, _: handler.send(429, Retry_After=9999),
    "within 1 s": lambda *_: time.sleep(1.5),
}


@pytest.mark.parametrize("message", BAD_REPLIES)
def test_a_bad_reply_is_an_error_with_its_cause(api, message):
    api.meddle = BAD_REPLIES[message]
    assert message in refusal(*api.verify, "--timeout", 1 if "within" in message else 60)
    assert len(api.requests) < 20
    assert all(path != "/elsewhere" for path, _, _ in api.requests)


def test_it_waits_as_long_as_a_busy_server_asks(api):
    times = []

    def busy_at_first(handler, answer):
        times.append(time.monotonic())
        return answer if len(times) > 1 else handler.send(429, Retry_After=2)

    api.meddle = busy_at_first
    passes(*api.verify)
    assert times[1] - times[0] >= 2
    api.requests.clear()
    api.meddle = lambda handler, _: handler.send(429, Retry_After=1)
    assert "busy 5 times" in refusal(*api.verify)
    assert sum(body is not None for _, _, body in api.requests) == 5


def test_the_key_goes_to_the_host_alone_and_into_no_report(api, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_API_KEY", KEY + "\n")
    with mock_api(folder) as proxy:
        for variable in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(variable, proxy.url)
        results = [run(*api.verify, "--json", "-", "--out", tmp_path)]
        assert proxy.requests == []
    assert {headers["Authorization"] for _, headers, _ in api.requests} == {f"Bearer {KEY}"}
    for status in (400, 401, 500):
        api.meddle = lambda handler, _, status=status: handler.send(status, {"error": f"bad {KEY}"})
        results.append(run(*api.verify, "--json", "-"))
    results.append(run("verify", folder, "--url", api.url.replace("//", f"//me:{KEY[:6]}@")))
    assert [one.returncode for one in results] == [0, 2, 2, 2, 2]
    texts = [one.stdout + one.stderr for one in results] + [
        (tmp_path / "replies.jsonl").read_text()
    ]
    assert not any(KEY[:6] in text for text in texts)


def test_options_that_cannot_apply_are_refused(api, folder):
    assert "URL must be like" in refusal("verify", folder, "--url", f"file://{folder}")
    assert "MODEL" in refusal("verify", "--url", api.url)
    assert "needs --serve" in refusal("bisect", folder, "--url", api.url)
    assert "requires --url or --serve" in refusal("verify", folder, "--served-name", "x")
    assert "do not apply" in refusal(*api.verify, "--sites", "logits")
    assert api.requests == []


def serving(home, **faults):
    """A command that also leaves a second process, and notes the ids of both."""
    program = f"{sys.executable} -m tests.support.mock_api {shlex.quote(json.dumps(faults))}"
    return f"sleep 999 & echo $! $$ >>{home}/ids; cd {ROOT}; exec {program}"


def still_running(home):
    ids = ",".join((home / "ids").read_text().split())
    states = subprocess.run(["ps", "-o", "stat=", "-p", ids], capture_output=True, check=False)
    return [state for state in states.stdout.split() if not state.startswith(b"Z")]


def test_a_server_that_was_started_is_stopped(folder, tmp_path):
    passes("verify", folder, "--serve", serving(tmp_path), *SMALL)
    deaf = f"trap '' TERM; echo $$ >>{tmp_path}/ids; exec sleep 999"
    assert "within 1 s" in refusal("verify", folder, "--serve", deaf, "--timeout", 1)
    assert still_running(tmp_path) == []
    assert "status 3 | no GPU" in refusal("verify", folder, "--serve", "echo no GPU; exit 3")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_it_is_stopped_if_lockstep_is(folder, tmp_path, how):
    command = [PROGRAM, "verify", folder, "--serve", f"echo $$ >{tmp_path}/ids; exec sleep 999"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not (tmp_path / "ids").exists() or not (tmp_path / "ids").read_text():
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(how)
    deadline = time.monotonic() + 60
    while still_running(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_cutting_finds_the_layer(folder, tmp_path, layer):
    verdict = judge("bisect", folder, "--serve", serving(tmp_path, ffn_gain=(layer, 1.1)), *SMALL)
    assert place(verdict["first"]) == (layer, "layer_out")
    assert f"layers.{layer}.ffn_down; value 1.1," in verdict["first"]["diagnosis"]["summary"]
    for cut in verdict["replies"]["cuts"]:
        assert (cut["ratio"] > 1) == (cut["layers"] > layer)
    assert still_running(tmp_path) == []


def test_git_bisect_gets_its_statuses(folder, tmp_path):
    commands = serving(tmp_path), serving(tmp_path, theta=5000), "exit 1"
    results = [run("bisect", folder, "--git", "--serve", one, *SMALL) for one in commands]
    assert [one.returncode for one in results] == [0, 1, 125]


def test_a_gate_takes_servers(api, folder, tmp_path):
    (tmp_path / "gate.toml").write_text(f"""
        models.tiny = "{folder}"
        inputs.usual = {{ sweep = true, max_tokens = 64 }}
        inputs.own = {{ prompt = "the end", generate = 12 }}
        engines.running = {{ url = "{api.url}" }}
        engines.started = {{ serve = {json.dumps(serving(tmp_path, theta=5000))} }}
        [[cases]]
        models = "tiny"
        inputs = ["usual", "own"]
        backends = ["running", "started"]
        precisions = "f32"
        caches = "f32"
    """)
    results = [case["result"] for case in judge("gate", tmp_path / "gate.toml")["gate"]["cases"]]
    assert [one["verdict"] for one in results] == ["pass", "diverged"] * 2
    assert results[3]["first"]["cause"] == "rope-theta"
    assert results[2]["run"]["rows"] == 12
