"""Checkpoints that a format's own library writes, and runs."""

import pytest

from tests.support.program import first, judge, passes, place
from tests.support.transformers_runs import DTYPES, TOKENS, load, lockstep, torch, transformers


def compressed(source, target, preset, dtype):
    """As llm-compressor would, with the simplest calibration."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import utils

    kinds = library.quantization
    model = load(source, dtype)
    scheme = kinds.preset_name_to_scheme(preset, ["Linear"]) if isinstance(preset, str) else preset
    for arguments in (scheme.weights, scheme.input_activations):
        if arguments and arguments.group_size == 128:
            arguments.group_size = 64
        if arguments and arguments.block_structure:
            arguments.block_structure = [48, 64]
    config = kinds.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    kinds.apply_quantization_config(model, config)

    def calibrate(module, name, arguments, blocks):
        common = None
        if hasattr(module, f"{name}_global_scale"):
            common = utils.generate_gparam(blocks.min(), blocks.max())
            getattr(module, f"{name}_global_scale").data = common
        if not arguments.dynamic:
            found = utils.calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, common)
            for part, values in zip(("scale", "zero_point"), found, strict=True):
                if (own := getattr(module, f"{name}_{part}", None)) is not None:
                    own.data = values.reshape(own.shape).to(own.dtype)

    for module in filter(utils.is_module_quantized, model.modules()):
        weight, arguments = module.weight.data, scheme.weights
        if arguments.block_structure:
            rows, columns = arguments.block_structure
            padded = utils.maybe_pad_tensor_for_block_quant(weight, (rows, columns))
            blocks = padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)
        else:
            blocks = weight.reshape(module.weight_scale.numel(), -1)
        calibrate(module, "weight", arguments, blocks)
        if scheme.input_activations:
            calibrate(module, "input", scheme.input_activations, torch.tensor([[-2.5, 3.1]]))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)
    return target


def static_integers():
    kinds = pytest.importorskip("compressed_tensors").quantization
    return kinds.QuantizationScheme(
        targets=["re:.*_proj$"],
        weights=kinds.QuantizationArgs(strategy="tensor"),
        input_activations=kinds.QuantizationArgs(strategy="tensor", symmetric=False),
    )


PRESETS = "W4A16 W4A16_ASYM W8A16 W8A8 W4A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4A16 NVFP4 MXFP4 MXFP8"


def holds_to(source, folder, model, run, precision, is_coarse=True):
    """The engine passes, the source's weights do not, and a fault is placed."""
    options = ("--model", folder, "--precision", precision)
    passes("check", run(model), *options)
    if is_coarse:
        unquantised = run(load(source, model.dtype))
        assert first("check", unquantised, *options)["layer"] == 0
    assert judge("diff-models", source, folder)["findings"] == []
    up = model.model.layers[1].mlp.up_proj
    up.forward = lambda x, own=up.forward: own(x) * 1.06
    assert place(first("check", run(model), *options)) == (1, "ffn_up")


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("preset", [*PRESETS.split(), "static"])
def test_compressed_tensors(source, tmp_path, run, preset, precision):
    if precision == "f32" and ("FP4" in preset or "MX" in preset):
        pytest.skip("the library decompresses these to bf16 only")
    scheme = static_integers() if preset == "static" else preset
    folder = compressed(source, tmp_path / "model", scheme, DTYPES[precision])
    holds_to(source, folder, load(folder, DTYPES[precision]), run, precision)


BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 2.5},
}


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_bitsandbytes(source, tmp_path, run, kind, precision):
    pytest.importorskip("bitsandbytes")
    dtype = DTYPES[precision]
    config = transformers.BitsAndBytesConfig(**BITSANDBYTES[kind], bnb_4bit_compute_dtype=dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, quantization_config=config, attn_implementation="eager"
    )
    model.save_pretrained(tmp_path / "model")
    for module in model.modules() if precision == "f32" else ():
        # On a CPU with AVX-512 BF16, its 4-bit kernel computes in bf16 whatever it is asked for.
        module.support_avx512bf16_for_cpu = False
    if (kind, precision) == ("int8", "f32"):
        # Its CPU code has 6.200124e-05 for 1 / 127², which is 6.2000124e-05.
        finding = first("check", run(model), "--model", tmp_path / "model")
        assert finding["actual"] / finding["expected"] == pytest.approx(1.00002, abs=2e-5)
        precision = "tf32"
    # In so short a row, int8's steps are as fine as bf16's.
    is_coarse = (kind, precision) != ("int8", "bf16")
    holds_to(source, tmp_path / "model", model, run, precision, is_coarse)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [
        ("affine", 4, 64),
        ("affine", 3, 32),
        ("affine", 6, 64),
        ("mxfp4", 4, 32),
        ("nvfp4", 4, 16),
        ("mxfp8", 8, 32),
    ],
)
def test_mlx(source, tmp_path, mode, bits, group, dtype):
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    folder = tmp_path / "model"
    model, config = utils.load_model(source)
    model.set_dtype(getattr(mx, dtype))
    model, config = utils.quantize_model(model, config, group, bits, mode=mode)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")

    def recorded(name):
        with lockstep.record(model, tmp_path / name, source=folder):
            model(mx.array([TOKENS[:24]]))
        return tmp_path / name

    passes("check", recorded("right"))
    assert judge("diff-models", source, folder)["findings"] == []
    up = model.layers[1].mlp.up_proj
    up.weight = (up.weight & 0x0F0F0F0F) << 4 | up.weight >> 4 & 0x0F0F0F0F
    finding = first("check", recorded("wrong"))
    assert place(finding) == (1, "ffn_up")
    assert finding["cause"] == ("packing-order" if bits == 4 else None)
