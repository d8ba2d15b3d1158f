import functools
import os

import pytest

from tests.support.program import VISIBLE_GPUS, run


@functools.cache
def why_there_is_no_gpu():
    result = run("verify", "--backend", "cuda", "--tokens", 1)
    return result.stderr.strip() if "is not available" in result.stderr else None


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
    if reason := why_there_is_no_gpu():
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture
def large_models(gpu):
    if not os.environ.get("LOCKSTEP_LARGE_MODELS"):
        pytest.skip("set LOCKSTEP_LARGE_MODELS to run this")
    return os.environ["LOCKSTEP_LARGE_MODELS"]
