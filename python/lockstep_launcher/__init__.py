"""The `lockstep` command that pip installs. It starts the program, which lies inside the package.

It is kept out of that package, because importing numpy and h5py would slow every command down.
"""

import os
import shutil
import signal
import sys
from importlib.metadata import distribution
from pathlib import Path


def _find_program() -> str | None:
    folders = [Path(folder).resolve() for folder in os.get_exec_path()]
    # A package that was installed without the program must not hide one that is later on PATH.
    while (own := Path(sys.argv[0]).parent.resolve()) in folders:
        del folders[: folders.index(own) + 1]
    inside = distribution("lockstep-llm").locate_file("lockstep/bin")
    return shutil.which("lockstep", path=os.pathsep.join(map(str, [inside, *folders])))


def main() -> int:
    program = _find_program()
    if program is None:
        print("lockstep: error: only the Python package is installed", file=sys.stderr)
        return 2
    # This Python has the extras that describe a model, even if its environment is not active.
    os.environ.setdefault("LOCKSTEP_PYTHON", sys.executable)
    # Python ignores these, and the program would take that for its caller's wish.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
