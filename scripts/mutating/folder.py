"""Where a survey keeps things, and how it has them judged."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lockstep


@dataclass
class Folder:
    path: Path

    @property
    def plan(self) -> Path:
        return self.path / "mutations.json"

    @property
    def results(self) -> Path:
        return self.path / "results.jsonl"

    def model(self, architecture: str) -> Path:
        return self.path / "architectures" / architecture / "model"

    def graph(self, architecture: str) -> Path:
        return self.model(architecture).with_name("graph.json")

    def unmutated(self, architecture: str, sequences: int) -> Path:
        return self.model(architecture).with_name(f"unmutated{sequences}")

    def mutated(self, number: int) -> Path:
        return self.path / "mutated" / str(number)

    def remove_unfinished(self) -> None:
        for name in ("architectures", "mutated"):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def check(self, architecture: str, dump: Path) -> tuple[dict[str, Any], float]:
        """The verdict, and the seconds that it took."""
        graph = self.graph(architecture)
        options = ("--graph", str(graph)) if graph.exists() else ()
        start = time.perf_counter()
        try:
            verdict = lockstep.check(dump, self.model(architecture), *options)
        except lockstep.CouldNotJudge as error:
            verdict = {"verdict": "error", "error": {"message": str(error)}, "findings": []}
        return verdict, round(time.perf_counter() - start, 3)

    def require_pass(self, architecture: str, sequences: int) -> float:
        dump = self.unmutated(architecture, sequences)
        verdict, seconds = self.check(architecture, dump)
        if verdict["verdict"] != "pass":
            raise SystemExit(f"{dump} does not pass: {verdict.get('error') or verdict['first']}")
        return seconds
