"""Real engines on a real model, with no checkpoint made by hand."""

import re

import pytest

from tests.support.program import first, judge, passes, place
from tests.support.quantised import rewrite
from tests.support.transformers_runs import load, lockstep, run_recorded, torch

# "The capital of France is Paris, and the capital of Italy is Rome."
TEXT = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158, 314, 7268, 30]
WRONG_BASE = 10_000  # for 100,000


@pytest.fixture(scope="module")
def short(smollm2, tmp_path_factory):
    """The first three layers, which have its largest outliers."""

    def shorten(tensors):
        for name in [one for one in tensors if re.match(r"model\.layers\.(?![012]\.)", one)]:
            del tensors[name]

    return rewrite(smollm2, tmp_path_factory.mktemp("model"), shorten, num_hidden_layers=3)


def assert_rope_is_named(dump, *options):
    finding = first("check", dump, *options, "--layers", 0)
    assert (place(finding), finding["cause"]) == ((0, "q_rope"), "rope-theta")


def assert_judged_sharply(model, tmp_path, *options, sensitivity):
    verdict = passes("check", run_recorded(model, TEXT, tmp_path, [10, 4, 1]), *options)
    assert not any("counts as noise" in note for note in verdict["notes"])
    assert all(
        one["sensitivity"] < sensitivity for one in verdict["sites"] if one["site"] == "ffn_up"
    )
    rotary = next(one for one in model.modules() if hasattr(one, "inv_freq"))
    rotary.inv_freq **= 0.8
    assert_rope_is_named(run_recorded(model, TEXT, tmp_path), *options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rounds_inputs", [False, True])
def test_torchao_int8(short, tmp_path, rounds_inputs):
    library = pytest.importorskip("torchao.quantization")
    model = load(short, torch.bfloat16)
    if rounds_inputs:
        library.quantize_(model, library.Int8DynamicActivationInt8WeightConfig())
    else:
        library.quantize_(model, library.Int8WeightOnlyConfig())
    options = ("--weights", "int8", "--activations", "int8" if rounds_inputs else "none")
    assert_judged_sharply(model, tmp_path, *options, sensitivity=0.04)


@pytest.mark.filterwarnings("ignore")
def test_torchs_dynamic_int8(short, tmp_path):
    model = torch.ao.quantization.quantize_dynamic(load(short), {torch.nn.Linear})
    options = ("--weights", "int8:tensor", "--activations", "uint8:tensor")
    assert_judged_sharply(model, tmp_path, *options, sensitivity=0.002)


@pytest.mark.filterwarnings("ignore")
def test_onnx_runtimes_dynamic_int8(short, tmp_path):
    """With unsigned weights, since its sums of signed ones overflow on CPUs without VNNI."""
    onnx_runs = pytest.importorskip("tests.support.onnx_runs")
    library = pytest.importorskip("onnxruntime.quantization")
    model = load(short)

    def recorded(name):
        onnx_runs.export(model, tmp_path / "plain.onnx")
        file = tmp_path / f"{name}.onnx"
        library.quantize_dynamic(
            tmp_path / "plain.onnx", file, weight_type=library.QuantType.QUInt8
        )
        session = onnx_runs.onnxruntime.InferenceSession(file)
        return onnx_runs.recorded(session, tmp_path / name, short)

    options = ("--weights", "uint8:tensor", "--activations", "uint8:tensor")
    assert passes("check", recorded("right"), *options)["numerics"]["weights"] == "uint8:tensor"
    model.model.rotary_emb.inv_freq **= 0.8
    assert_rope_is_named(recorded("wrong"), *options)


def test_a_peft_adapter(short, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)
    model = peft.get_peft_model(load(short, torch.bfloat16), settings)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    model(torch.tensor([TEXT]), labels=torch.tensor([TEXT])).loss.backward()
    optimiser.step()
    model.eval().save_pretrained(tmp_path / "lora")
    assert_judged_sharply(model, tmp_path, "--adapter", tmp_path / "lora", sensitivity=0.04)


def test_mlx_lm_in_4_bits(short, tmp_path):
    mx, mlx_lm = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm")
    folder = tmp_path / "model"
    mlx_lm.convert(str(short), str(folder), quantize=True)

    def recorded(name, source, **changes):
        model, _ = mlx_lm.load(str(source), model_config=changes)
        with lockstep.record(model, tmp_path / name, source=folder):
            model(mx.array([TEXT[:10]]))
        return tmp_path / name

    passes("check", recorded("right", folder))
    assert_rope_is_named(recorded("wrong", folder, rope_theta=WRONG_BASE))
    assert place(first("check", recorded("unquantised", short), "--sites", "embed"))[1] == "embed"
    # transformers 5 saves this tokenizer without its rule for digits, which `tokenizers` confirms.
    load = pytest.importorskip("tokenizers").Tokenizer.from_file
    a, b = (load(str(one / "tokenizer.json")).encode("a\n\n1.").ids for one in (short, folder))
    names = [one["name"] for one in judge("diff-models", short, folder)["findings"]]
    assert names == ([] if a == b else ["ids of a sample text"])
