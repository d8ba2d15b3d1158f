#!python
"""The `lockstep` command that pip installs. It starts the program, which lies inside the package.

It does not import the package, because numpy and h5py would slow every command down.
"""

import os
import signal
import sys
from importlib.metadata import distribution

program = str(distribution("lockstep").locate_file("lockstep/bin/lockstep"))
# This Python has the extras that describe a model, even if its environment is not active.
os.environ.setdefault("LOCKSTEP_PYTHON", sys.executable)
# Python ignores these, and the program would take that for its caller's wish.
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
os.execv(program, [program, *sys.argv[1:]])
