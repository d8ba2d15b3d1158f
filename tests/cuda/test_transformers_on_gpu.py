import pytest

from tests.support.program import judge, make_model
from tests.support.transformers_runs import DTYPES, TOKENS, load, run_recorded


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("precision", DTYPES)
def test_no_alarm(real_gpu, tmp_path, precision, attention):
    shape = ("--layers", 1, "--hidden", 1024, "--ffn", 4096, "--kv-heads", 2)
    model = load(make_model(tmp_path / "m", *shape), DTYPES[precision], attention).to("cuda")
    dump = run_recorded(model, (TOKENS * 7)[:300], tmp_path, [264, 28, 6, 1, 1])
    verdict = judge("check", dump, "--threads", 2)
    assert (verdict["verdict"], verdict["first"]) == ("pass", None)
    assert verdict["numerics"]["precision"] == precision
