import os

import pytest

from scripts import fault_matrix
from tests.support import program
from tests.support.gpus import require_precision
from tests.support.program import BUILT, VISIBLE_GPUS

ON_CPU = BUILT.with_name("lockstep_cuda_on_cpu")


@pytest.fixture
def real_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
    require_precision("f32")


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Runs the program that has tests/cuda/on_cpu in place of CUDA."""
    if not ON_CPU.exists():
        pytest.skip("needs Boost.Context, for lockstep_cuda_on_cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for module in (program, fault_matrix):
        monkeypatch.setattr(module, "PROGRAM", str(ON_CPU))


@pytest.fixture(params=["real_gpu", "emulated_gpu"])
def gpu(request):
    request.getfixturevalue(request.param)


@pytest.fixture(params=["real_gpu", "emulated_gpu"])
def slow_gpu(request):
    """For tests that take minutes in all on the CPU."""
    if request.param == "emulated_gpu" and not os.environ.get("LOCKSTEP_SLOW_TESTS"):
        pytest.skip("set LOCKSTEP_SLOW_TESTS to run this without a GPU")
    request.getfixturevalue(request.param)


@pytest.fixture
def large_models(real_gpu):
    if not os.environ.get("LOCKSTEP_LARGE_MODELS"):
        pytest.skip("set LOCKSTEP_LARGE_MODELS to run this")
    return os.environ["LOCKSTEP_LARGE_MODELS"]
