"""Builds the example engine."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = (ROOT / "examples" / "tiny_engine.c").read_text()
BROKEN = SOURCE.replace("head / (heads / kv_heads)", "head % kv_heads")
HEADERS = ROOT / "harness" / "capture"
COMPILE = ["cc", "-std=c99", "-Wall", "-Werror", "-O1", "-I", HEADERS]


def build(program, source=SOURCE):
    subprocess.run(
        [*COMPILE, "-xc", "-", "-lm", "-o", program], input=source, text=True, check=True
    )
    return program
