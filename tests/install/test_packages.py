"""What a user is told, and what is installed, on a system that lacks the libraries."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_missing_libraries_get_the_command_that_installs_them(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("fmt", "HDF5")]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, *hidden]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "sudo apt-get install libfmt-dev libhdf5-dev\n" in result.stderr
    assert "brew install fmt hdf5\n" in result.stderr


@pytest.fixture
def conda(tmp_path):
    """An environment with an fmt and an h5cc that no build may take beside the system's."""
    prefix = tmp_path / "my conda"
    for folder in ("conda-meta", "bin", "lib/cmake/fmt"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "lib/cmake/fmt/fmt-config.cmake").write_text('message(FATAL_ERROR "conda\'s fmt")')
    (prefix / "bin/h5cc").write_text("#!/bin/sh\nexit 1\n")
    (prefix / "bin/h5cc").chmod(0o755)
    return prefix


def configure(folder, prefix, *options):
    """As in the activated environment."""
    variables = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CMAKE_PREFIX_PATH": str(prefix)}
    options = "-DLOCKSTEP_CUDA=OFF", "-DLOCKSTEP_TESTS=OFF", *options
    command = ["cmake", "-S", ROOT, "-B", folder, *options]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_systems_compiler_takes_no_library_from_conda(conda, tmp_path):
    result = configure(tmp_path / "build", conda)
    assert result.returncode == 0, result.stderr
    assert conda.name not in (tmp_path / "build/CMakeCache.txt").read_text()


def test_condas_compiler_takes_no_library_from_the_system(conda, tmp_path):
    shutil.rmtree(conda / "lib")
    (conda / "bin/c++").symlink_to(shutil.which("c++"))
    result = configure(tmp_path / "build", conda, f"-DCMAKE_CXX_COMPILER={conda}/bin/c++")
    assert result.returncode != 0
    assert "conda install -c conda-forge pkg-config cli11 fmt hdf5 libcurl zlib" in result.stderr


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
