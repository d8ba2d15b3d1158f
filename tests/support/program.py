"""Runs the lockstep program as a user would."""

import json
import os
import subprocess
from pathlib import Path

BUILT = Path(__file__).parents[2] / "build" / "lockstep"
PROGRAM = os.environ.setdefault("LOCKSTEP_PROGRAM", str(BUILT))
# Four times quicker on the tiny model. The walk-throughs and the C++ tests use the scalar code.
os.environ.setdefault("LOCKSTEP_PRODUCTS", "openblas")
# So that `auto` means the same everywhere. Only the `gpu` fixture shows a GPU to the program.
VISIBLE_GPUS = os.environ.setdefault("LOCKSTEP_TEST_GPUS", os.getenv("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run(*arguments, **options):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout


def ids(*arguments):
    return [int(text) for text in output(*arguments).split(",")]


def make_model(path, *arguments):
    output("make-model", "-o", path, *arguments)
    return path


def record(model, path, *arguments):
    output("trace", model, "-o", path, *arguments)
    return path


def judge(*arguments):
    result = run(*arguments, "--json", "-")
    verdict = json.loads(result.stdout)
    assert result.returncode == ["pass", "diverged", "error"].index(verdict["verdict"])
    return verdict


def passes(*arguments):
    verdict = judge(*arguments)
    assert verdict["verdict"] == "pass", verdict["first"] or verdict["error"]
    assert verdict["first"] is None
    assert verdict["warnings"] == []
    return verdict


def trusted(*arguments):
    """What a pass takes on trust, which also ends its headline."""
    words = "; ".join(passes(*arguments)["coverage"]["trusted"])
    headline = output(*arguments).partition("\n")[0]
    assert headline.endswith(f"(on trust: {words})") if words else "on trust" not in headline
    return words


def first(*arguments):
    verdict = judge(*arguments)
    assert verdict["verdict"] == "diverged", verdict.get("error")
    assert verdict["first"]["ratio"] > 1
    return verdict["first"]


def place(finding):
    return finding["layer"], finding["site"]


def refusal(*arguments, **options):
    """The one line with which the program declines to judge."""
    result = run(*arguments, **options)
    assert result.returncode == 2, result.stdout
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def listed(numbers):
    return ",".join(map(str, numbers))
