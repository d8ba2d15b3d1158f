"""Runs llama.cpp's tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.program import PROGRAM

CAPTURE = Path(PROGRAM).with_name("lockstep-llama")
needs_capture = pytest.mark.skipif(not CAPTURE.exists(), reason="needs a build that found libllama")


def tool(name, *arguments):
    beside_python = str(Path(sys.executable).parent)
    program = shutil.which(name, path=os.pathsep.join([beside_python, os.environ["PATH"]]))
    if program is None:
        pytest.skip(f"needs llama.cpp's {name}")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]


def last_logits(model, prompt, folder):
    """The prompt's ids and its last row of logits, with an f32 cache."""
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "--no-warmup")
    tool(
        "llama-debug",
        "-m",
        model,
        "-p",
        prompt,
        *exact,
        "--save-logits",
        "--logits-output-dir",
        folder,
    )
    stem = folder / f"llamacpp-{model.stem}"
    return list(np.fromfile(f"{stem}-tokens.bin", np.int32)), np.fromfile(f"{stem}.bin", np.float32)
