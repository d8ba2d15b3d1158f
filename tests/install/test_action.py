"""Runs the script of the GitHub Action's last step, as a runner would."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import tiny_engine
from tests.support.program import PROGRAM

yaml = pytest.importorskip("yaml")

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def run_gate(workspace, **given):
    inputs = {name: entry["default"] for name, entry in ACTION["inputs"].items()}
    inputs |= {"program": PROGRAM} | given
    step = ACTION["runs"]["steps"][-1]
    expressions = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
    environment = {name: expressions[text] for name, text in step["env"].items()}
    files = {name: workspace / name for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")}
    for file in files.values():
        file.write_text("")
    result = subprocess.run(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
        cwd=workspace,
        env=os.environ | environment | files,
        capture_output=True,
        check=False,
    )
    return result.returncode, *(file.read_text() for file in files.values())


def manifest_for(workspace, source):
    tiny_engine.build(workspace / "engine", source)
    (workspace / "gate.toml").write_text(
        "models.m = { layers = 2, format = 'hf' }\ninputs.i = { tokens = [1, 2, 3] }\n"
        "engines.mine = './engine'\n[[cases]]\nmodels = 'm'\ninputs = 'i'\nbackends = 'mine'\n"
        "precisions = 'f32'\ncaches = 'f32'\n"
    )


def test_a_correct_engine_passes(tmp_path):
    manifest_for(tmp_path, tiny_engine.SOURCE)
    status, summary, outputs = run_gate(tmp_path)
    assert (status, outputs) == (0, "verdict=pass\n")
    assert "PASS" in summary


def test_a_fault_fails_the_step_and_is_in_the_summary(tmp_path):
    manifest_for(tmp_path, tiny_engine.BROKEN)
    status, summary, outputs = run_gate(tmp_path, shard="1/1")
    assert (status, outputs) == (1, "verdict=diverged\n")
    assert "gqa-mapping" in summary.replace("\\", "")
    reports = tmp_path / "lockstep-reports"
    assert json.loads((reports / "gate.json").read_text())["verdict"] == "diverged"
    assert {path.name for path in reports.iterdir()} == {"gate.json", "gate.xml", "gate.html"}


def test_an_input_stays_text(tmp_path):
    manifest_for(tmp_path, tiny_engine.SOURCE)
    name = "-a $(touch ran) b.toml"
    shutil.move(tmp_path / "gate.toml", tmp_path / name)
    assert run_gate(tmp_path, manifest=name, reports="my reports")[0] == 0
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_judged_is_an_error(tmp_path):
    status, summary, outputs = run_gate(tmp_path)
    assert (status, outputs) == (2, "verdict=error\n")
    assert "NOT JUDGED" in summary
