"""Every example of the manual prints what it shows. The wheel's tests run the README's."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.pages import blocks_of, examples_in, run_examples, skip_unless_it_can_run
from tests.support.program import PROGRAM, output

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))
WITH_EXAMPLES = [page for page in PAGES if any(examples_in(page.read_text()))]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_it_prints_what_it_shows(page, tmp_path):
    text, build = page.read_text(), Path(PROGRAM).parent
    path = f"{build}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    skip_unless_it_can_run(text, path)
    if "cmake --install" in text and not (build / "cmake_install.cmake").exists():
        pytest.skip("LOCKSTEP_PROGRAM is not in a build folder")
    (tmp_path / "build").symlink_to(build)
    for folder in ("examples", "harness/capture"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    environment = os.environ | {
        "PATH": path,
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT / "python"),
    }
    # Tests may run as root, and on one core.
    environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    environment["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    del environment["LOCKSTEP_PRODUCTS"]
    assert run_examples(text, tmp_path, environment) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_it_shows_no_command_that_would_not_be_run(page):
    assert not {kind for kind, _ in blocks_of(page.read_text())} & {"", "sh", "bash", "shell"}


def test_each_command_that_the_text_names_has_those_options():
    text = " ".join(page.read_text() for page in [*PAGES, ROOT / "README.md"])
    commands = re.findall(r"^  ([a-z][a-z-]+)  ", output("--help"), re.M)
    named = re.findall(rf"`(?:lockstep )?({'|'.join(commands)}) (--[^`]*)`", text)
    assert named
    for command, rest in named:
        for option in re.findall(r"--[a-z-]+", rest):
            assert re.search(rf"{option}\s", output(command, "--help")), (command, option)
