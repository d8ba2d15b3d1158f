"""What a user is told, and what is installed, on a system that lacks the libraries."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_missing_libraries_get_the_command_that_installs_them(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("fmt", "HDF5")]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, *hidden]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "sudo apt-get install libfmt-dev libhdf5-dev\n" in result.stderr
    assert "brew install fmt hdf5\n" in result.stderr


def test_homebrew_gets_its_own_names(tmp_path):
    for tool in ("awk", "bash", "dirname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    (tmp_path / "brew").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "brew").chmod(0o755)
    result = subprocess.run(
        [ROOT / "scripts" / "install-packages", "libgtest-dev", "python3-h5py"],
        env=os.environ | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    verb, *formulas = result.stdout.split()
    assert verb == "install"
    assert {"cmake", "hdf5", "openblas", "libomp", "googletest"} < set(formulas)
    assert not any(name.endswith("-dev") or name == "g++" for name in formulas)
    assert "python3-h5py" in result.stderr
