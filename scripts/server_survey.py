"""Judges correct servers of SmolLM2-135M by their replies. Every divergence is a false alarm.

Usage: python -m scripts.server_survey FOLDER [--only PATTERN] [--share X]

FOLDER holds smollm2-f16.gguf, from llama.cpp's converter, and gets each run's replies and verdict,
so that a survey can be resumed. It needs LOCKSTEP_SMOLLM2 and what scripts/serve does, with
lockstep and llama-quantize on PATH. It prints a Markdown table.
"""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

SERVE = Path(__file__).with_name("serve")
# A server's first run has the default budget, and the others this one, which is half as slow.
SMALLER = ("-n", "32", "--max-tokens", "64")
OLLAMA_TEMPLATE = """{{- if not .System }}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{{ end }}{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


@dataclass(frozen=True)
class Setup:
    server: str
    weights: str  # a type of llama-quantize, or of mlx_lm.convert, or empty for the folder
    runs: int
    flags: str = ""
    options: str = ""  # that tell Lockstep what the server does not

    def __str__(self) -> str:
        return " ".join(filter(None, (self.server, self.weights, self.flags)))


SETUPS = (
    Setup("mlx", "", 6),
    Setup("sglang", "", 18),
    Setup("mlx", "float32", 2),
    Setup("vllm", "", 10),
    Setup("mlx", "4-bit", 2),
    Setup("vllm", "", 3, "--dtype float16"),
    Setup("vllm", "", 2, "--dtype float32", "--precision f32"),
    Setup("vllm", "", 2, "--kv-cache-dtype fp8"),
    Setup("sglang", "", 2, "--dtype float16"),
    Setup("llama-server", "F16", 4),
    Setup("llama-server", "F16", 2, "-fa off"),
    Setup("llama-server", "BF16", 2),
    Setup("llama-server", "Q8_0", 10),
    Setup("llama-server", "Q4_K_M", 10),
    Setup("llama-server", "Q4_0", 6),
    Setup("llama-server", "Q8_0", 4, "-ctk q8_0 -ctv q8_0", "--kv q8_0"),
    Setup("ollama", "F16", 39),
    Setup("ollama", "Q8_0", 38),
    Setup("ollama", "Q4_K_M", 38),
)


def model_of(setup: Setup, home: Path) -> Path:
    source = Path(os.environ["LOCKSTEP_SMOLLM2"])
    if not setup.weights:
        return source
    if setup.server == "mlx":
        target = home / f"mlx-{setup.weights}"
        how = ["-q"] if setup.weights == "4-bit" else ["--dtype", setup.weights]
        convert = "import torch; from mlx_lm.convert import main; main()"
        command = [os.environ["LOCKSTEP_PYTHON"], "-c", convert, "--hf-path", str(source)]
        command += ["--mlx-path", str(target), *how]
    else:
        target = home / f"smollm2-{setup.weights.lower()}.gguf"
        command = ["llama-quantize", str(home / "smollm2-f16.gguf"), str(target), setup.weights]
    if not target.exists():
        subprocess.run(command, check=True, capture_output=True)
    return target


@contextmanager
def running(model: Path, log: Path, *words: str) -> Iterator[str]:
    """The URL of a server that scripts/serve starts with these words."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | {"LOCKSTEP_MODEL": str(model), "LOCKSTEP_PORT": str(port)}
    with log.open("w") as output:
        process = subprocess.Popen(
            [SERVE, *words], env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        ready = "/" if words[0] == "ollama" else "/health"
        while True:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(log.read_text(errors="replace")[-4000:])
            with suppress(OSError), build_opener(ProxyHandler({})).open(url + ready):
                break
            time.sleep(0.2)
        yield url
    finally:
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(5)


def verdicts_of(setup: Setup, home: Path, share: float) -> list[dict[str, Any]]:
    first_seed = 100 * SETUPS.index(setup)
    runs = range(max(1, round(share * setup.runs)))
    outs = [home / "replies" / re.sub(r"\W+", "-", f"{setup} {run}") for run in runs]
    if not all((out / "verdict.json").exists() for out in outs):
        model = model_of(setup, home)
        words = [setup.server, *setup.flags.split()]
        if setup.server == "ollama":  # which would otherwise take a template of its own
            words += [f'TEMPLATE """{OLLAMA_TEMPLATE}"""', "PARAMETER num_thread 1"]
        with running(model, home / f"{first_seed}.log", *words) as url:
            for run, out in enumerate(outs):
                if (out / "verdict.json").exists():
                    continue
                command = ["lockstep", "verify", str(model), "--url", url, *setup.options.split()]
                command += ["--seed", str(first_seed + run), "--out", str(out), "--json", "-"]
                command += SMALLER if run else ()
                # The chat template is the same in every run, and slow to render.
                variables = os.environ | ({"LOCKSTEP_PYTHON": "false"} if run else {})
                result = subprocess.run(command, capture_output=True, check=False, env=variables)
                (out / "verdict.json").write_bytes(result.stdout)
    return [json.loads((out / "verdict.json").read_text()) for out in outs]


def _row(setup: Setup, verdicts: list[dict[str, Any]]) -> str:
    outcomes = [one["verdict"] for one in verdicts]
    judged = [one for one in verdicts if one["verdict"] != "error"]
    cells = [f"`{setup}`", len(verdicts), outcomes.count("diverged"), outcomes.count("error")]
    if judged:
        errors = sorted(one["replies"]["tests"][0]["error"] for one in judged)
        cells += [f"{errors[0]:.2f} to {errors[-1]:.2f}"]
        cells += [f"{max(one['sites'][0]['ratio'] for one in judged):.2f}"]
        cells += [f"{judged[0]['coverage']['sees'] or 0:.1g}"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern, such as 'llama-server Q'")
    parser.add_argument("--share", type=float, default=1, help="of each setup's runs")
    arguments = parser.parse_args()
    # Each core takes a setup of its own.
    os.environ.update(OMP_NUM_THREADS="1", LLAMA_ARG_THREADS="1")
    chosen = [setup for setup in SETUPS if re.search(arguments.only, str(setup))]
    for setup in chosen:
        model_of(setup, arguments.folder)
    print("| server | runs | false alarms | refused | error | worst ratio | `sees` |")
    print("| --- " * 7 + "|")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = pool.map(lambda one: verdicts_of(one, arguments.folder, arguments.share), chosen)
        print("\n".join(map(_row, chosen, verdicts)))


if __name__ == "__main__":
    main()
