"""The build, installed and packed, as someone outside the checkout gets it."""

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.program import PROGRAM

BUILD = Path(PROGRAM).parent


def succeeds(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_works(prefix):
    program = prefix / "bin" / "lockstep"
    assert succeeds(program, "verify", cwd=prefix).startswith("PASS")
    for header in ("lockstep_dump.h", "lockstep/gtest.hpp"):
        assert (prefix / "include" / header).is_file()


@pytest.fixture(autouse=True)
def needs_a_build():
    if not (BUILD / "CPackConfig.cmake").exists():
        pytest.skip("LOCKSTEP_PROGRAM is not in a build folder")


def test_a_project_uses_the_package_after_it_is_moved(tmp_path):
    succeeds("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "déplacé ici")
    assert_works(prefix)

    project = shutil.copytree(prefix / "share/doc/lockstep/examples/kernel_test", tmp_path / "p")
    (project / "gate.toml").write_text(
        "models.m = { layers = 1 }\ninputs.i = { tokens = [1, 2] }\n[[cases]]\nmodels = 'm'\n"
        "inputs = 'i'\nbackends = 'avx'\nprecisions = 'f32'\ncaches = 'f32'\n"
    )
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write("lockstep_add_gate(gate MANIFEST gate.toml)\n")
    succeeds("cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    succeeds("cmake", "--build", project / "build")
    assert "0 tests failed out of 2" in succeeds("ctest", "--test-dir", project / "build")


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs dpkg-dev")
def test_the_deb_and_the_tarball(tmp_path):
    succeeds("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    (deb,) = tmp_path.glob("*.deb")
    depends = succeeds("dpkg-deb", "--field", deb, "Depends")
    assert "libhdf5" in depends
    assert "libcurl" in depends
    assert not re.search(r"cuda|cublas|nvidia", depends)
    succeeds("dpkg-deb", "--extract", deb, tmp_path / "root")
    assert_works(tmp_path / "root" / "usr")

    (tarball,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(tarball) as archive:
        (top,) = {name.split(os.sep)[0] for name in archive.getnames()}
    succeeds("tar", "-xf", tarball, "-C", tmp_path / "root")
    assert_works(tmp_path / "root" / top)
