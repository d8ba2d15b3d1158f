"""Each kind of model under the lowest transformers that pyproject.toml allows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.media import cached
from tests.support.program import first, passes, refusal

ROOT = Path(__file__).parents[2]
LOWEST = re.search(r"transformers>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]

RECORD = """
import sys, torch, transformers, lockstep
lowest, kind, folder, faulty = sys.argv[1:]
assert transformers.__version__ == lowest
model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
for dump in ("right", "wrong"):
    with torch.no_grad(), lockstep.record(model, dump):
        model(torch.tensor([[464, 2068, 7586, 21831]]))
    model.get_submodule(faulty).weight.data *= 1.02
"""


@pytest.mark.parametrize(
    ("kind", "name", "faulty"),
    [
        ("AutoModelForCausalLM", "openai-community/gpt2", "transformer.h.5.mlp.c_fc"),
        (
            "AutoModelForCausalLM",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "model.layers.5.mlp.up_proj",
        ),
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer.5.output.dense"),
    ],
)
def test_it_passes_a_trained_model_and_places_a_fault(kind, name, faulty, tmp_path, monkeypatch):
    packages = os.environ.get("LOCKSTEP_LOWEST_TRANSFORMERS")
    if not packages:
        pytest.skip("set LOCKSTEP_LOWEST_TRANSFORMERS to run this")
    monkeypatch.setenv("PYTHONPATH", f"{packages}{os.pathsep}{ROOT / 'python'}")
    command = [sys.executable, "-c", RECORD, LOWEST, kind, cached(name), faulty]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert passes("check", tmp_path / "right")["run"]["engine"] == f"transformers {LOWEST}"
    assert first("check", tmp_path / "wrong")["layer"] == 5


def test_an_older_one_is_refused_with_the_command_that_mends_it(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    (tmp_path / "transformers.py").write_text("__version__ = '5.3.0'")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    message = refusal("describe", tmp_path, "-o", tmp_path / "graph.json")
    assert f"transformers 5.3.0 is too old; run: {sys.executable} -m pip install" in message
    assert f"'transformers>={LOWEST}'" in message
