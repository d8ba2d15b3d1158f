"""The ways into a vLLM: its workers' RPC, its HTTP server, and a vllm.LLM."""

import re
from contextlib import suppress
from typing import Any

from lockstep.serving.control import Control, Report, add_routes


def _control_of(worker: Any) -> Control:
    control: Control = vars(worker.model_runner).setdefault("_lockstep", Control())
    return control


class WorkerExtension:
    """vLLM makes this a base class of its worker, so `self` is that worker."""

    def lockstep_start(self: Any, folder: str, **options: Any) -> Report:
        report = _control_of(self).start("vllm_runner", self, folder, **options)
        # With several ranks, vLLM would leave the others' answers unread.
        if "error" in report and self.vllm_config.parallel_config.world_size == 1:
            raise ValueError(f"lockstep_start: {report['error']}")
        return report

    def lockstep_stop(self: Any, reason: str = "", waits: bool = True) -> Report:
        return _control_of(self).stop(reason, waits)


def send_to(llm: Any, command: str, arguments: dict[str, Any]) -> list[Report]:
    try:
        return list(llm.collective_rpc(command, kwargs=arguments))
    except Exception as error:
        return [_report_of(error)]


async def _send_over_http(app: Any, command: str, arguments: dict[str, Any]) -> list[Report]:
    try:
        return list(await app.state.engine_client.collective_rpc(command, kwargs=arguments))
    except Exception as error:
        return [_report_of(error)]


def _report_of(error: Exception) -> Report:
    if "is not implemented" in str(error):
        return {
            "error": "vLLM has not loaded Lockstep's plugin; if VLLM_PLUGINS is set, add lockstep"
        }
    ours = re.search("lockstep_start: (.*?)(', please check .*)?$", str(error))
    return {"error": ours[1] if ours else str(error)}


def register() -> None:
    """vLLM calls this in each of its processes. Nothing runs until a recording is started."""
    with suppress(ImportError):  # another version must still start
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        # It passes on what it lacks to its worker, whose class may yet get the extension too.
        WorkerWrapperBase.lockstep_start = WorkerExtension.lockstep_start
        WorkerWrapperBase.lockstep_stop = WorkerExtension.lockstep_stop
        add_routes("vllm.entrypoints.serve.instrumentator.health", "router", _send_over_http)
