"""Runs the console blocks of the walk-throughs. In what they print, "..." stands for any text."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.program import PROGRAM

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs" / "walkthroughs").glob("*.md"))


def commands_in(page):
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text(), re.M | re.S):
        for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
            command, _, printed = entry.partition("\n")
            yield command, printed.splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_it_prints_what_it_shows(page, tmp_path):
    for folder in ("examples", "harness/capture"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    environment = os.environ | {"PATH": f"{Path(PROGRAM).parent}:{os.environ['PATH']}"}
    del environment["LOCKSTEP_PRODUCTS"]
    commands = list(commands_in(page))
    assert len(commands) > 3
    for command, lines in commands:
        result = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, text=True, capture_output=True
        )
        printed = result.stdout + result.stderr
        assert result.returncode == {"DIVERGED": 1, "NOT JUDG": 2}.get(printed[:8], 0), printed
        pattern = ".*".join(".*".join(map(re.escape, line.strip().split("..."))) for line in lines)
        assert re.search(pattern, printed, re.S), printed
