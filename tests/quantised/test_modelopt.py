"""Checkpoints that NVIDIA's Model Optimizer writes."""

import copy

import pytest

from tests.support.program import first, judge, passes, place
from tests.support.transformers_runs import TOKENS, load, torch

quantization = pytest.importorskip("modelopt.torch.quantization")

from modelopt.torch.export import export_hf_checkpoint  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from tests.support.quantised import rewrite  # noqa: E402

# NVFP4 with AWQ can be calibrated only on a GPU.
KINDS = """
FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY MXFP8_DEFAULT MXFP4_DEFAULT
NVFP4_DEFAULT W4A16_NVFP4 W4A8_NVFP4_FP8 W4A8_MXFP4_FP8 INT4_AWQ W4A8_AWQ_BETA INT8_SMOOTHQUANT
INT8_WEIGHT_ONLY mixed
""".split()


def settings_of(kind):
    if kind != "mixed":
        return copy.deepcopy(getattr(quantization, f"{kind}_CFG"))
    settings = copy.deepcopy(quantization.NVFP4_MLP_ONLY_CFG)
    in_fp8 = {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3)}}
    settings["quant_cfg"].append(in_fp8 | {"enable": True})
    return settings


def quantised(source, kind):
    """The model, which then imitates its quantising."""
    model = load(source, torch.bfloat16)
    return quantization.quantize(model, settings_of(kind), lambda own: own(torch.tensor([TOKENS])))


def exported(source, kind, target):
    target = rewrite(source, target, lambda tensors: None)
    export_hf_checkpoint(quantised(source, kind), export_dir=target)
    return target


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_read_as_its_source_within_its_rounding(source, tmp_path, kind):
    folder = exported(source, kind, tmp_path / "model")
    assert judge("diff-models", source, folder)["findings"] == []
    if kind == "mixed":
        assert "MIXED_PRECISION" in (folder / "config.json").read_text()
    name = "model.layers.1.mlp.down_proj.weight"
    wrong = rewrite(folder, tmp_path / "wrong", lambda all: all.update({name: all[name].flip(0)}))
    assert judge("diff-models", source, wrong)["first"]["name"] == name


def test_its_own_rounding_of_inputs_passes(source, tmp_path, run):
    kind = "FP8_PER_CHANNEL_PER_TOKEN"
    folder, model = exported(source, kind, tmp_path / "model"), quantised(source, kind)
    stored = load_file(folder / "model.safetensors")
    for path, module in model.named_modules():
        if path.endswith("_proj"):  # its imitation would round some ties the other way
            module.weight_quantizer.disable()
            levels = stored[f"{path}.weight"].float()
            module.weight.data.copy_(levels * stored[f"{path}.weight_scale"][:, None])
    passes("check", run(model), "--model", folder)
    assert first("check", run(load(source, torch.bfloat16)), "--model", folder)["layer"] == 0


def test_an_engine_must_scale_its_inputs_first(source, tmp_path, run):
    folder = exported(source, "INT8_SMOOTHQUANT", tmp_path / "model")
    stored = load_file(folder / "model.safetensors")

    def engine(forgets=None):
        model = load(source)
        model.load_state_dict({name: stored[name].float() for name in model.state_dict()})
        for path, module in model.named_modules():
            if path.endswith("_proj"):
                module.weight.data *= stored[f"{path}.weight_scale"][:, None]
                factors = 1 if path == forgets else stored.get(f"{path}.pre_quant_scale", 1)
                step = stored[f"{path}.input_scale"]
                module.forward = lambda x, own=module.forward, factors=factors, step=step: own(
                    (x * factors / step).round().clamp(-128, 127) * step
                )
        return run(model)

    passes("check", engine(), "--model", folder)
    wrong = first("check", engine("model.layers.1.mlp.down_proj"), "--model", folder)
    assert place(wrong) == (1, "ffn_down")
