"""Runs the recording in a child process, so that a crash inside libllama ends in a message."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from lockstep_llama import Refusal
from lockstep_llama.library import Library, find_library
from lockstep_llama.options import USAGE, Options, parse

_FAILED = 2


def _fail(reason: object) -> int:
    print(f"lockstep-llama: error: {reason}", file=sys.stderr)
    return _FAILED


def _record(options: Options, file: Path) -> None:
    # Python would raise inside a callback, where llama.cpp cannot be stopped.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or a failed assertion starts a debugger
    try:
        # First, because numpy would bring in the system's C++ library, which may be too old.
        library = Library(file)
        from lockstep_llama.recording import record

        record(options, library)
    except (Refusal, OSError) as error:
        sys.exit(_fail(error))
    except ModuleNotFoundError as error:
        sys.exit(_fail(f"{sys.executable} lacks {error.name}; pip installs it with Lockstep"))


def main() -> int:
    try:
        options = parse(sys.argv[1:])
        if options is None:
            print(USAGE, end="")
            return 0
        file = find_library(options.library)
    except Refusal as error:
        return _fail(error)
    child = multiprocessing.get_context("fork").Process(target=_record, args=(options, file))
    child.start()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: child.terminate())
    child.join()
    if child.exitcode == -signal.SIGTERM or child.exitcode == -signal.SIGINT:
        return _fail("interrupted")
    if child.exitcode and child.exitcode < 0:
        return _fail(
            f"llama.cpp crashed ({signal.strsignal(-child.exitcode)}). If its own programs run "
            f"this model, then {file} is of a build that lockstep-llama does not understand"
        )
    return 0 if child.exitcode == 0 else _FAILED
