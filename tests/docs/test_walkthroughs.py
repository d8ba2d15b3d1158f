"""Runs the console blocks of the walk-throughs. In what they print, "..." stands for any text."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.program import PROGRAM, output

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs" / "walkthroughs").glob("*.md"))


def commands_in(page):
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text(), re.M | re.S):
        for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
            command, _, printed = entry.partition("\n")
            yield command, printed.splitlines()


def assert_shows(lines, printed):
    pattern = ".*".join(".*".join(map(re.escape, line.strip().split("..."))) for line in lines)
    assert re.search(pattern, printed, re.S), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_it_prints_what_it_shows(page, tmp_path, request):
    if "gpt2" in page.read_text():
        pytest.importorskip("transformers")
        request.getfixturevalue("gpt2")  # which is then in the cache
    if "assert_close" in page.read_text():
        pytest.importorskip("torch")
    build = Path(PROGRAM).parent
    if "cmake --install" in page.read_text() and not (build / "cmake_install.cmake").exists():
        pytest.skip("LOCKSTEP_PROGRAM is not in a build folder")
    (tmp_path / "build").symlink_to(build)
    for folder in ("examples", "harness/capture"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = f"{build}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT / "python"),
    }
    del environment["LOCKSTEP_PRODUCTS"]
    commands = list(commands_in(page))
    assert len(commands) > 3
    for command, lines in commands:
        result = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, text=True, capture_output=True
        )
        printed = result.stdout + result.stderr
        assert result.returncode == {"DIVERGED": 1, "NOT JUDG": 2}.get(printed[:8], 0), printed
        assert_shows(lines, printed)


def test_the_readme_finds_its_bug(tmp_path, monkeypatch):
    pytest.importorskip("torch")  # which must be loaded before mlx
    mlx_lm, lockstep = pytest.importorskip("mlx_lm"), pytest.importorskip("lockstep")
    readme = (ROOT / "README.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.S).groups()
    monkeypatch.chdir(tmp_path)
    output(*re.search(r"`lockstep (make-model .*?)`", readme)[1].split())
    model, tokenizer = mlx_lm.load("gemma2")
    with pytest.raises(AssertionError) as raised:
        exec(code, {"lockstep": lockstep, "mlx_lm": mlx_lm, "model": model, "tokenizer": tokenizer})
    assert_shows(shown.splitlines(), raised.exconly())
