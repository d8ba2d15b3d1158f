import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import llama_cpp  # noqa: E402
from tests.support.program import make_model, record  # noqa: E402


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Removes the files of a test that passed, which over a whole run come to 20 GB."""
    report = (yield).get_result()
    if report.when == "call" and report.passed and "tmp_path" in item.funcargs:
        item.addfinalizer(partial(shutil.rmtree, item.funcargs["tmp_path"], ignore_errors=True))


def folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to run this")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def stories():
    return folder_from("LOCKSTEP_STORIES260K")


@pytest.fixture(scope="session")
def smollm2():
    return folder_from("LOCKSTEP_SMOLLM2")


@pytest.fixture(scope="session")
def smollm2_quantised(smollm2, tmp_path_factory):
    pytest.importorskip("gguf")
    pytest.importorskip("torch")
    from tests.support.gguf_files import convert_llama

    source = convert_llama(smollm2, tmp_path_factory.mktemp("smollm2") / "f16.gguf", "smollm")

    def quantise(kind):
        target = source.with_stem(kind)
        if not target.exists():
            llama_cpp.tool("llama-quantize", source, target, kind)
        return target

    return quantise


@pytest.fixture(scope="session")
def gpt2():
    return folder_from("LOCKSTEP_GPT2")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LOCKSTEP_PYTHON", sys.executable)
        # This Python's environment may hold llama.cpp's programs, and need not be active.
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}")
        yield


@pytest.fixture(scope="module", params=llama_cpp.BUILDS)
def llama_build(request, tmp_path_factory):
    """Puts a lockstep-llama on PATH that loads this build."""
    library = llama_cpp.folder_of(request.param)
    launcher = llama_cpp.write_launcher(tmp_path_factory.mktemp("bin"), "--library", library)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(launcher.parent), prepend=os.pathsep)
        yield request.param


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The same weights as `gguf`."""
    return make_model(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="session")
def expected(gguf, tmp_path_factory):
    """The reference's trace of the built-in input."""
    return record(gguf, tmp_path_factory.mktemp("trace") / "expected.h5", "--backend", "reference")


@pytest.fixture
def actual(gguf, tmp_path):
    """The avx backend's trace of the built-in input, which a test may change."""
    return record(gguf, tmp_path / "actual.h5")
