"""A BLAS that multiplies wrongly must never give a verdict or a golden."""

import pytest

from tests.support.program import BUILT, passes, refusal


@pytest.fixture
def wrong(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(BUILT.with_name("libwrong_blas.so")))
    return lambda routine: monkeypatch.setenv("WRONG_BLAS", routine)


@pytest.mark.parametrize("routine", ["dgemm", "sgemm"])
def test_no_verdict(gguf, actual, wrong, routine):
    wrong(routine)
    for command in (("verify", gguf), ("check", actual)):
        assert "OpenBLAS multiplied wrongly" in refusal(*command, "--products", "openblas")
        passes(*command, "--products", "scalar")


def test_no_golden(gguf, wrong, tmp_path):
    wrong("dgemm")
    assert "OpenBLAS multiplied wrongly" in refusal("golden", gguf, "-o", tmp_path / "golden.h5")
    assert not (tmp_path / "golden.h5").exists()


def test_bisect_does_not_take_it_for_an_input_to_pass_over(gguf, wrong):
    wrong("dgemm")
    message = refusal("bisect", gguf, "--inject", "tail-skipped@1:ffn_up", "--products", "scalar")
    assert "OpenBLAS multiplied wrongly" in message
