"""Starts and stops a server's recording: in its workers, and over HTTP."""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

Report = dict[str, Any]  # of one worker. Its "error" is empty or absent if all went well.
Send = Callable[[Any, str, dict[str, Any]], Awaitable[list[Report]]]


class Control:
    """A worker's side. It raises nothing, as an exception could put the ranks out of step."""

    def __init__(self) -> None:
        self._recording: Any = None

    def start(self, recorder: str, server: Any, /, folder: str, **options: Any) -> Report:
        """`recorder` is the module whose attach(server, folder, options) returns a recording."""
        if self._recording is not None and not self._recording.has_ended:
            return {"error": "a recording is under way; stop it first"}
        try:
            from lockstep.serving.recording import Options

            if unknown := options.keys() - Options.__annotations__.keys():
                raise ValueError(f"there is no option '{min(unknown)}'")
            attach = import_module(f"lockstep.recorders.{recorder}").attach
            self._recording = attach(server, folder, Options(**options))
        except Exception as error:
            return {"error": str(error) if isinstance(error, OSError | ValueError) else repr(error)}
        return {"folder": str(Path(folder).resolve())}

    def stop(self, reason: str = "", waits: bool = True) -> Report:
        if self._recording is None:
            return {"error": "no recording was started"}
        try:
            return dict(self._recording.stop(reason, waits))
        except Exception as error:
            return {"error": repr(error)}


def has_started_in_part(reports: list[Report]) -> bool:
    """The ranks that did start must then be stopped."""
    return len({not report.get("error") for report in reports}) > 1


def joined(reports: list[Report]) -> Report:
    """One report for all ranks."""
    report = next((one for one in reports if one.get("error")), reports[0])
    folder = Path(report.get("folder", ""))
    return report | ({"folder": str(folder.parent)} if folder.match("rank[0-9]*") else {})


def add_routes(module: str, router: str, send: Send) -> None:
    """Only if the operator has named a folder for dumps. A client cannot choose where they go.

    They go on the module's router. send(app, command, arguments) reaches the workers.
    """
    if not (dumps := os.environ.get("LOCKSTEP_DUMPS")):
        return
    from fastapi import Request
    from fastapi.responses import JSONResponse

    def respond(report: Report) -> Any:
        return JSONResponse(report, 400 if report.get("error") else 200)

    async def start(request: Request) -> Any:
        try:
            options = await request.json() if await request.body() else {}
            if not isinstance(options, dict) or "folder" in options:
                raise ValueError("the body must be a JSON object of options, and names no folder")
            Path(dumps).mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(
                prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=Path(dumps).resolve()
            )
        except (OSError, ValueError) as error:
            return respond({"error": str(error)})
        reports = await send(request.app, "lockstep_start", options | {"folder": folder})
        report = joined(reports)
        if has_started_in_part(reports):
            await send(request.app, "lockstep_stop", {"reason": report["error"]})
        if report.get("error"):
            with suppress(OSError):
                Path(folder).rmdir()
        return respond(report)

    async def stop(request: Request) -> Any:
        # The wait for the disk is here, so that the workers go on serving.
        while True:
            reports = await send(request.app, "lockstep_stop", {"waits": False})
            if not any(report.get("is_writing") for report in reports):
                return respond(joined(reports))
            await asyncio.sleep(0.1)

    # Both servers guard /v1 with their API key.
    for name, handler in (("start", start), ("stop", stop)):
        getattr(import_module(module), router).post(f"/v1/lockstep/{name}")(handler)
