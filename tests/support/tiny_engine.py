"""Builds the example engine."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = (ROOT / "examples" / "tiny_engine.c").read_text()
COMPILE = ["cc", "-std=c99", "-Wall", "-Werror", "-O1", "-I", str(ROOT / "harness" / "capture")]
RIGHT_HEAD = "head / (heads / kv_heads)"
WRONG_HEAD = "head % kv_heads"


def build(program, source=SOURCE):
    subprocess.run(
        [*COMPILE, "-xc", "-", "-lm", "-o", program], input=source, text=True, check=True
    )
    return program
