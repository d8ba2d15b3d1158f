"""Tiny described models. Importing it skips a test module without transformers."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from lockstep.describing.model import describe  # noqa: E402
from scripts import tiny_models  # noqa: E402


@dataclass
class Described:
    folder: Path
    graph: Path

    @property
    def options(self):
        return "--model", self.folder, "--graph", self.graph

    def load(self, precision="bf16", **changes):
        return tiny_models.load(self.folder, precision, **changes)

    def record(self, model, **how):
        return tiny_models.record_cached(
            model, Path(tempfile.mkdtemp(dir=self.graph.parent)), **how
        )


def described(folder):
    """In this process, which saves importing transformers again for each model."""
    graph = folder.with_suffix(".json")
    graph.write_text(json.dumps(describe(folder, 64, False, False)))
    return Described(folder, graph)


def tiny(kind, tmp_path, **changes):
    return described(tiny_models.save(kind, tmp_path / "model", **changes))
