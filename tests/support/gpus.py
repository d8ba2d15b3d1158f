"""What the GPU at hand can compute in: one before Ampere lacks tf32 and bf16."""

import functools

import pytest

from tests.support import program
from tests.support.program import run


@functools.cache
def why_cuda_cannot_run(_program, precision):
    result = run("verify", "--backend", "cuda", "--precision", precision, "--tokens", 1)
    is_refused = "is not available" in result.stderr or "or later" in result.stderr
    return result.stderr.strip() if is_refused else None


def require_precision(precision):
    if reason := why_cuda_cannot_run(program.PROGRAM, precision):
        pytest.skip(f"needs a GPU: {reason}")


def usable(precisions):
    return [one for one in precisions if not why_cuda_cannot_run(program.PROGRAM, one)]
