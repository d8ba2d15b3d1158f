"""Runs the real vLLM and SGLang on the CPU, from where scripts/setup-servers put them."""

import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

LAUNCHER = Path(__file__).parents[2] / "scripts" / "server-python"
KEY = "a-key-for-tests"
_COMMANDS = {
    "vllm": "-m vllm.entrypoints.cli.main serve {} --max-model-len 512 --block-size 32 "
    "--enforce-eager",
    "sglang": "-m sglang.launch_server --model-path {} --device cpu --max-total-tokens 2048 "
    "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
}

needs_servers = pytest.mark.skipif(
    not os.environ.get("LOCKSTEP_SERVERS"), reason="set LOCKSTEP_SERVERS to run this"
)


@contextmanager
def _process(engine, arguments, home, variables):
    """A server has children of its own, so its whole group is stopped."""
    (home / "fault").touch()
    variables = os.environ | {"PLANTED_FAULT": str(home / "fault")} | variables
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [LAUNCHER, engine, *map(str, arguments)],
            stdout=log,
            stderr=log,
            cwd=home,
            env=variables,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _end_of_log(home):
    return (home / "log").read_text(errors="replace")[-6000:]


def run_in(engine, job, home, *arguments, **variables):
    """Runs a function of tests/support/server_jobs.py in that server's Python, within `home`."""
    command = ["-m", "tests.support.server_jobs", job, *arguments]
    with _process(engine, command, home, variables) as process:
        assert process.wait(900) == 0, _end_of_log(home)
    return json.loads((home / "result.json").read_text())


class Server:
    def __init__(self, engine, home, port):
        self.engine, self.home, self.port = engine, home, port

    def ask(self, path, body=None, key=KEY):
        """The status and the JSON of the answer."""
        request = Request(
            f"http://127.0.0.1:{self.port}{path}",
            body if body is None or isinstance(body, bytes) else json.dumps(body).encode(),
            {"Content-Type": "application/json", "Authorization": f"Bearer {key}"},
        )
        try:
            answer = build_opener(ProxyHandler({})).open(request, timeout=600)
        except HTTPError as error:
            answer = error
        with answer:
            return answer.status, json.loads(answer.read() or "null")

    def post(self, path, body):
        status, answer = self.ask(path, body)
        assert status == 200, (answer, _end_of_log(self.home))
        return answer

    def complete(self, prompt, name=None, **settings):
        """The text of each reply. `name` becomes part of the request's id."""
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0} | settings
        if name is not None:
            body["request_id" if self.engine == "vllm" else "rid"] = name
        model = self.ask("/v1/models")[1]["data"][0]["id"]
        return [
            one["text"] for one in self.post("/v1/completions", body | {"model": model})["choices"]
        ]

    def at_once(self, *requests):
        """Each is a prompt and its settings."""
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda one: self.complete(one[0], **one[1]), requests))

    @contextmanager
    def recording(self, **options):
        folder = Path(self.post("/v1/lockstep/start", options)["folder"])
        try:
            yield folder
        finally:
            status, report = self.ask("/v1/lockstep/stop", {})
        assert status == 200, (report, _end_of_log(self.home))

    @contextmanager
    def planted(self, fault):
        """tests/support/cpu_servers/planted_faults.py lists them."""
        (self.home / "fault").write_text(fault)
        try:
            yield
        finally:
            (self.home / "fault").write_text("")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(engine, model, home, *flags, **variables):
    server = Server(engine, home, free_port())
    command = [word.format(model) for word in _COMMANDS[engine].split()]
    command += ["--host", "127.0.0.1", "--port", server.port, "--api-key", KEY, *flags]
    variables = {"LOCKSTEP_DUMPS": str(home / "dumps")} | variables
    with _process(engine, command, home, variables) as process:
        deadline = time.monotonic() + 600
        while True:
            assert process.poll() is None and time.monotonic() < deadline, _end_of_log(home)
            with suppress(OSError):
                if server.ask("/health")[0] == 200:
                    break
            time.sleep(0.5)
        yield server
