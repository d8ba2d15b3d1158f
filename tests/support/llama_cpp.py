"""Runs llama.cpp's tools."""

import os
import shlex
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support.program import PROGRAM

CAPTURE = "lockstep-llama"
# A test with this mark runs once for each build, and finds CAPTURE on PATH.
on_each_build = pytest.mark.usefixtures("llama_build")
BUILDS = "llama-server", "llama-cpp-python"


def folder_of(build):
    """For `--library`."""
    if build == "llama-server":
        found = shutil.which(build)
    else:
        found = (package := find_spec("llama_cpp")) and package.origin
    if not found or not find_spec("xxhash"):
        pytest.skip(f"needs {build}, and xxhash")
    return Path(found).resolve().parent


def write_launcher(folder, *options):
    """One that adds these options."""
    words = [Path(PROGRAM).with_name(CAPTURE), *options]
    (folder / CAPTURE).write_text(f'#!/bin/sh\nexec {shlex.join(map(os.fspath, words))} "$@"\n')
    (folder / CAPTURE).chmod(0o755)
    return folder / CAPTURE


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"needs llama.cpp's {name}")
    result = subprocess.run([name, *map(str, arguments)], capture_output=True, check=False)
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
