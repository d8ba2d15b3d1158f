"""Surveys one architecture in a process of its own, and keeps the result."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

MOST_SECONDS = 300

Result = dict[str, Any]
# Takes a kind of model and its folder, and fills in the result as far as it gets.
Survey = Callable[[str, Path, Result], None]


def _work(survey: Survey, kind: str, home: Path) -> None:
    os.setpgid(0, 0)  # so that the judge can be stopped with it
    result: Result = {}
    try:
        survey(kind, home, result)
    except Exception as error:
        result["error"] = " ".join(str(error).split())[:200] or type(error).__name__
    (home / "result.json").write_text(json.dumps(result))


def result_of(survey: Survey, kind: str, home: Path) -> Result:
    file = home / "result.json"
    if not file.exists():
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
        forking = multiprocessing.get_context("fork")
        worker = forking.Process(target=_work, args=(survey, kind, home))
        worker.start()
        try:
            worker.join(MOST_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(cast(int, worker.pid), signal.SIGKILL)
        if not file.exists():
            file.write_text(json.dumps({"stage": "judge", "error": "it did not finish"}))
    result: Result = json.loads(file.read_text())
    print(kind, result, file=sys.stderr)
    return result
