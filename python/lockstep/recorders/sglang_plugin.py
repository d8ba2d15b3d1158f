"""The ways into an SGLang: its HTTP server, an sglang.Engine, and its dumper."""

import logging
from functools import partial
from typing import Any

from lockstep.serving.control import Control, Report, add_routes

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def _obey(handle: Any, scheduler: Any, message: Any) -> Any:
    """Lockstep's commands travel as those of SGLang's dumper, which reach every rank."""
    if not message.method.startswith("lockstep_"):
        return handle(scheduler, message)
    from sglang.srt.managers.io_struct import DumperControlReqOutput

    control = vars(scheduler).setdefault("_lockstep", Control())
    start = partial(control.start, "sglang_scheduler", scheduler)
    report = (start if message.method == "lockstep_start" else control.stop)(**message.body)
    reports = scheduler.tp_group.all_gather_object(report)
    scheduler.send_control_output(DumperControlReqOutput(success=True, response=reports), message)
    return None


async def _send(manager: Any, command: str, arguments: dict[str, Any]) -> list[Report]:
    from sglang.srt.managers.io_struct import DumperControlReqInput

    answers = await manager.dumper_control(DumperControlReqInput(method=command, body=arguments))
    absent = {
        "error": "SGLang has not loaded Lockstep's plugin; if SGLANG_PLUGINS is set, add lockstep"
    }
    return [report for answer in answers for report in answer.response or [absent]]


def send_to(engine: Any, command: str, arguments: dict[str, Any]) -> list[Report]:
    return list(engine.loop.run_until_complete(_send(engine.tokenizer_manager, command, arguments)))


async def _send_over_http(_app: Any, command: str, arguments: dict[str, Any]) -> list[Report]:
    from sglang.srt.entrypoints.http_server import get_global_state

    return await _send(get_global_state().tokenizer_manager, command, arguments)


def _help_the_dumper(_result: Any, scheduler: Any, *_: Any, **_named: Any) -> None:
    try:
        from sglang.srt.debug_utils.dumper import dumper

        if dumper.may_enable:
            from lockstep.recorders.sglang_notes import Notes

            Notes(scheduler, dumper)
    except Exception as error:
        logging.getLogger("lockstep").warning("Lockstep adds nothing to the dumper: %r", error)


def register() -> None:
    """SGLang calls this in each of its processes. Nothing runs until a recording is started."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_SCHEDULER}.handle_dumper_control", _obey, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.__init__", _help_the_dumper, HookType.AFTER)
    add_routes("sglang.srt.entrypoints.http_server", "app", _send_over_http)
