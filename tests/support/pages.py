"""Runs the examples of a page of the manual in order, in one folder.

In a `console` block, a command starts with "$ " and is followed by some of what it prints, in which
"..." stands for any text. A `python` block is a script, and a `text` block after it is its error.
"""

import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

from tests.support.media import cached
from tests.support.servers import free_port

_MODELS = r"(?:HuggingFaceTB|google|openai-community)/[\w.-]+"
_PACKAGES = {
    "torch|assert_close|test_attention": "torch",
    "gpt2|transformers\\.": "transformers",
    "mlx_lm": "mlx_lm",
}


def blocks_of(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)


def examples_in(text):
    """Each is the words of a process, and lines that it must print."""
    blocks = blocks_of(text)
    for (kind, block), (next_kind, following) in zip(blocks, [*blocks[1:], ("", "")], strict=False):
        if kind == "python":
            yield ["python", "-c", block], following.splitlines() if next_kind == "text" else []
        if kind == "console":
            for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
                command, _, printed = entry.partition("\n")
                yield ["bash", "-c", command], printed.splitlines()


def skip_unless_it_can_run(text, path):
    code = "\n".join(words[-1] for words, _ in examples_in(text))
    for sign, package in _PACKAGES.items():
        if re.search(sign, code):
            pytest.importorskip(package)
    for name in re.findall(_MODELS, code):
        cached(name)
    for sign, program in {
        "llama-server|lockstep-llama": "llama-server",
        "mpirun": "mpirun",
    }.items():
        if re.search(sign, code) and not shutil.which(program, path=path):
            pytest.skip(f"{program} is not installed")


def _wait_for(port, server):
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail("the server ended")


def _status_due(command, lines):
    shown = "\n".join(lines)
    if command.startswith("!") or " ! " in command:
        return 0
    return 2 if "NOT JUDGED" in shown else int(bool(re.search("DIVERGED|DIFFERENT", shown)))


def run_examples(text, folder, environment):
    """Returns how many there were."""
    for port in set(re.findall(r"--port (\d+)", text)):
        text = re.sub(rf"\b{port}\b", str(free_port()), text)
    examples = list(examples_in(text))
    options = {"cwd": folder, "env": environment, "stderr": subprocess.STDOUT}
    with ExitStack() as servers:
        for words, lines in examples:
            command = words[-1]
            if command.endswith("&"):
                server = subprocess.Popen(
                    [*words[:-1], "exec " + command[:-1]], stdout=subprocess.DEVNULL, **options
                )
                servers.enter_context(server)
                servers.callback(server.kill)
                _wait_for(int(re.search(r"--port (\d+)", command)[1]), server)
                continue
            result = subprocess.run(
                words, stdout=subprocess.PIPE, text=True, check=False, **options
            )
            assert result.returncode == _status_due(command, lines), command + "\n" + result.stdout
            parts = [re.escape(part) for line in lines for part in line.strip().split("...")]
            assert re.search(".*?".join(filter(None, parts)), result.stdout, re.S), result.stdout
    return len(examples)
