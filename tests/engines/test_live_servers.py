"""The real vLLM and SGLang serve trained SmolLM2 over HTTP, with their default caches."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

from tests.support.program import first, judge, passes, place, refusal
from tests.support.servers import needs_servers, serving

pytestmark = needs_servers

# Each is longer than a block of vLLM's cache.
RULES = (
    "You are a helpful assistant who answers every question briefly, politely and in plain English,"
    " without any jargon at all, and who never makes anything up, whatever is asked."
)
FABLE = (
    "One quick brown fox jumps over the lazy dog, and then runs off into the forest, where it meets"
    " a bear and a wolf, who are both on their way to town."
)
TALE = (
    "Long ago, in a small town by the sea, there lived an old fisherman who went out every morning"
    " before the sun rose, and came back with nothing at all."
)
# Their next tokens are so sure that no batch's rounding changes them.
COUNTING = ["1, 2, 3, 4, 5,", "Monday, Tuesday, Wednesday,", "a b c d e f g"]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("vllm", "sglang")],
)
def server(request, smollm2, tmp_path_factory):
    with serving(request.param, smollm2, tmp_path_factory.mktemp(request.param)) as running:
        yield running
    shutil.rmtree(running.home / "dumps")


def meta_of(dump):
    return json.loads((dump / "meta.json").read_text())


def test_requests_at_once_pass_with_old_and_new_prefixes(server):
    server.complete(f"{RULES} Hello")
    with server.recording() as dump:
        server.at_once(
            (f"{RULES} What is Paris?", {}),
            (f"{FABLE} A", {"temperature": 0.8, "top_k": 20, "n": 2}),
            (f"{FABLE} Then", {"temperature": 1, "repetition_penalty": 1.3, "logit_bias": {5: 2}}),
            ("Once upon", {"temperature": 1, "top_p": 0.9, "min_tokens": 2}),
        )
    verdict = passes("check", dump)
    assert verdict["coverage"]["trusted"] == []
    assert verdict["coverage"]["sees"] < 0.02
    assert {"vllm": "vLLM 0.36.0", "sglang": "SGLang 1.0.1"}[server.engine] in str(verdict["run"])
    assert (7, "k_rope") in {place(site) for site in verdict["sites"] if site["ratio"]}
    assert len(meta_of(dump)["generations"]) == 5
    assert meta_of(dump)["unrecorded_steps"]
    assert max(np.load(file)[:, 2].max() for file in dump.glob("step*/fork.npy")) >= 32


def test_2_percent_in_one_layer_is_placed(server):
    with server.planted("ffn 7 1.02"), server.recording() as dump:
        server.at_once(("France has its capital in", {}), ("Two and two make", {}))
    finding = first("check", dump)
    assert (*place(finding), finding["cause"]) == (7, "ffn_down", "wrong-constant")


def test_a_sampler_that_takes_the_least_likely_id(server):
    with server.planted("sampler"), server.recording(layers_only=True) as dump:
        server.complete("Three blind", temperature=0.8)
    finding = first("check", dump)
    assert (finding["site"], finding["cause"]) == ("tokens", "sampled-impossible")


def test_a_prefix_from_before_the_weights_changed_is_placed(server):
    with server.planted("values 7 1.2"):
        server.complete(TALE)
    with server.recording() as dump:
        server.at_once((f"{TALE} One day", {}), ("Four and twenty", {}))
    verdict = judge("check", dump)
    assert place(verdict["first"]) == (7, "attn_context")
    assert verdict["first"]["position"] >= 32
    assert any("that entry was stale" in note for note in verdict["notes"])


@contextmanager
def steady_stream(server):
    """Gives a function that waits until each of two clients has had one more reply."""
    due = {prompt: server.complete(prompt, max_tokens=2) for prompt in COUNTING}
    stops, counts = threading.Event(), [0, 0]

    def keep_asking(client):
        for prompt in cycle(COUNTING[client:]):
            assert server.complete(prompt, max_tokens=2) == due[prompt]
            counts[client] += 1
            if stops.is_set():
                return

    def wait():
        for client, count in enumerate(list(counts)):
            while counts[client] == count:
                assert not clients[client].done(), clients[client].exception()
                time.sleep(0.02)

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_asking, client) for client in (0, 1)]
        try:
            yield wait
        finally:
            stops.set()
        for client in clients:
            client.result()


def test_a_recorder_that_fails_half_way_changes_no_token(server):
    def failure_of(options, spoil):
        wait()
        dump = Path(server.post("/v1/lockstep/start", options)["folder"])
        while not (dump / "step1").exists():
            wait()
        spoil(dump)
        for _ in range(3):
            wait()
        status, report = server.ask("/v1/lockstep/stop", {})
        assert (status, report["folder"]) == (400, str(dump)) and report["steps"] > 0
        assert report["error"] in refusal("check", dump)
        return report["error"]

    def block_the_disk(dump):
        """Every step writes this file."""
        (dump / "full").symlink_to("/dev/full")
        (dump / "full").replace(dump / "meta.json")

    with steady_stream(server) as wait:
        small = {"layers_only": True, "max_bytes": 2_000_000}
        assert "cap of 2,000,000 bytes" in failure_of(small, lambda _: None)
        assert "No space left" in failure_of({"layers_only": True}, block_the_disk)


def test_one_request_records_only_what_it_names_on_a_busy_server(server):
    options = {"matching": "wanted", "requests": 1, "layers_only": True}
    with steady_stream(server) as wait:
        wait()
        dump = Path(server.post("/v1/lockstep/start", options)["folder"])
        assert server.ask("/v1/lockstep/start", {})[0] == 400
        server.complete("Seven swans", "wanted-1")
        server.complete("Six geese", "wanted-2")
        while (dump / "UNFINISHED").exists():
            wait()
    assert passes("check", dump)["coverage"]["trusted"] == []
    assert [len(one["rows"]) for one in meta_of(dump)["generations"]] == [3]


def test_a_wrong_start_is_refused_and_leaves_nothing(server):
    before = set(server.home.glob("dumps/*"))
    assert server.ask("/v1/lockstep/start", {}, key="another")[0] == 401
    for body, words in [
        (b"{", "line 1 column 2"),
        ({"folder": "elsewhere"}, "names no folder"),
        ({"requests": "many"}, "'requests' must be a whole number above 0, not 'many'"),
        ({"layer_only": True}, "there is no option 'layer_only'"),
    ]:
        status, report = server.ask("/v1/lockstep/start", body)
        assert status == 400 and words in report["error"]
    assert set(server.home.glob("dumps/*")) == before
    assert server.complete(COUNTING[0], max_tokens=2) == [" 6"]
