"""Runs the lockstep program: LOCKSTEP_PROGRAM, or the one that pip installed, or that on PATH."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.dump import PathLike


class CouldNotJudge(RuntimeError):
    """Neither agreement nor divergence: the trace, the model or the options are at fault."""


class TakenOnTrust(UserWarning):
    """A pass that left something unjudged, which the verdict's `coverage.trusted` lists."""


def _program() -> PathLike:
    installed = Path(__file__).with_name("bin") / "lockstep"
    return os.environ.get("LOCKSTEP_PROGRAM") or (installed if installed.exists() else "lockstep")


def run_check(
    trace: PathLike, model: PathLike | None, options: Sequence[str]
) -> tuple[dict[str, Any], str]:
    """The verdict and its text."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "verdict.json")
        command: list[PathLike] = [_program(), "check", trace]
        command += [*options, "--json", report, *(() if model is None else ("--model", model))]
        environment = {"LOCKSTEP_PYTHON": sys.executable, **os.environ}
        try:
            result = subprocess.run(
                command, capture_output=True, encoding="utf-8", env=environment, check=False
            )
        except FileNotFoundError as error:
            raise CouldNotJudge(
                f"there is no program '{command[0]}'; put lockstep on PATH, or name it in "
                "LOCKSTEP_PROGRAM"
            ) from error
        if result.returncode not in (0, 1):
            # Before its error may come its progress, and the warnings of transformers.
            start = max(result.stderr.rfind("lockstep: error"), 0)
            raise CouldNotJudge(result.stderr[start:].strip())
        verdict = json.loads(report.read_text(encoding="utf-8"))
    if verdict["verdict"] == "pass" and (trusted := verdict["coverage"].get("trusted")):
        warnings.warn(f"the pass takes on trust: {'; '.join(trusted)}", TakenOnTrust, stacklevel=3)
    return verdict, result.stdout


def check(trace: PathLike, model: PathLike | None = None, *options: str) -> dict[str, Any]:
    """The JSON verdict of `lockstep check`, for a pass or a divergence."""
    return run_check(trace, model, options)[0]


def assert_agrees(trace: PathLike, model: PathLike | None = None, *options: str) -> None:
    """Fails with Lockstep's report unless the trace passes `lockstep check`."""
    __tracebackhide__ = True
    verdict, text = run_check(trace, model, options)
    if verdict["verdict"] != "pass":
        raise AssertionError(text)
