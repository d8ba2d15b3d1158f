import pytest

from tests.support.onnx_runs import export, recorded
from tests.support.program import first, passes
from tests.support.transformers_runs import load


@pytest.mark.filterwarnings("ignore")
def test_passes_and_a_fault_is_placed(folder, tmp_path):
    model = load(folder)
    session = export(model, tmp_path / "right.onnx")
    verdict = passes("check", recorded(session, tmp_path / "right", folder))
    assert (verdict["coverage"]["rows"], verdict["coverage"]["missing"]) == (22, [])
    assert "run" not in vars(session)

    model.model.layers[2].self_attn.scaling *= 1.1
    session = export(model, tmp_path / "wrong.onnx")
    finding = first("check", recorded(session, tmp_path / "wrong", folder))
    assert (finding["layer"], finding["cause"]) == (2, "attn-scale")
    assert "layers.2.self_attn" in finding["tensor"]
