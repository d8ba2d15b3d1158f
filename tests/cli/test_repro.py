import json

import numpy as np
import pytest

from tests.support.program import make_model, output, record, refusal


def repro(trace, folder, *site):
    output("repro", trace, *site, "-o", folder)
    arrays = {file.stem: np.load(file) for file in folder.glob("*.npy")}
    return json.loads((folder / "meta.json").read_text()) | arrays


def scores(case):
    keys = np.repeat(case["k"], case["q"].shape[1] // case["k"].shape[1], 1).astype(float)
    return np.einsum("rhd,khd->rhk", case["q"], keys) * case["scale"]


def softmax(values, case):
    visible = np.arange(values.shape[-1]) <= case["positions"][:, None, None]
    weights = np.exp(values.astype(float)) * visible
    return weights / weights.sum(-1, keepdims=True)


def attention(case):
    values = np.repeat(case["v"], case["q"].shape[1] // case["v"].shape[1], 1)
    return np.einsum("rhk,khd->rhd", softmax(scores(case), case), values)


def rope(case):
    turn = np.exp(1j * case["positions"][:, None, None] * case["frequencies"])
    assert case["pairing"] == "interleaved"
    return ((case["x"][..., ::2] + 1j * case["x"][..., 1::2]) * turn).view(float)


def norm(case):
    x = case["x"].astype(float)
    return case["gain"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + case["eps"])


KERNELS = {
    "embed": lambda case: case["weight"] * case["scale"],
    "rms_norm": norm,
    "linear": lambda case: case["x"].astype(float) @ case["weight"].T + case["bias"],
    "rope": rope,
    "scores": scores,
    "softmax": lambda case: softmax(case["scores"], case),
    "attention": attention,
    "add": lambda case: case["a"] + case["b"],
    "gated_activation": lambda case: case["gate"] / (1 + np.exp(-case["gate"])) * case["up"],
}


@pytest.mark.parametrize(
    "fault",
    [
        "embed-scale",
        "norm-eps@0",
        "bias-dropped@1:k_proj",
        "rope-position-restart@2",
        "attn-scale@1",
        "mask-missing@1",
        "mask-offset@2:attn_context",
        "residual-normed@3",
        "gate-up-swapped@0",
    ],
)
def test_a_right_kernel_passes_the_case_and_the_faulty_one_fails(tmp_path, fault):
    model = make_model(tmp_path / "m.gguf", "--biases", "--type", "q8_0")
    case = repro(record(model, tmp_path / "t.h5", "--inject", fault), tmp_path / "case")
    assert case["cause"] == fault.split("@")[0]
    ours = KERNELS[case["op"]](case)
    keys = ours.shape[-1]
    assert (np.abs(ours - case["expected"][..., :keys]) <= case["limit"][..., :keys]).all()
    assert (np.abs(case["actual"] - case["expected"]) > case["limit"]).any()


def test_a_large_matrix_is_cut_to_the_failing_outputs(tmp_path):
    model = make_model(tmp_path / "m.gguf", "--vocab", 20000, "--layers", 1, "--type", "q4_0")
    trace = record(model, tmp_path / "t.h5", "--inject", "tail-skipped=-3@all:logits")
    case = repro(trace, tmp_path / "case")
    assert (case["first_output"], case["weight"].shape) == (16384, (3616, 128))
    assert (case["weight_type"], case["weight_bytes"].shape) == ("q4_0", (3616, 72))
    assert (case["actual"][:, -3:] == 0).all()


def test_says_why_there_is_no_case(gguf, actual, tmp_path):
    case = tmp_path / "case"
    assert "nothing diverges" in refusal("repro", actual, "-o", case)
    sparse = record(gguf, tmp_path / "t.h5", "--sites", "layer_out", "--inject", "attn-scale@1")
    assert "record the sites after layer 0, layer_out" in refusal("repro", sparse, "-o", case)
    assert not case.exists()
    assert repro(actual, case, "layers/1/ffn_up")["cause"] is None
    assert "exists already" in refusal("repro", actual, "logits", "-o", case)
