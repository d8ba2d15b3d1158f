import numpy as np
import pytest

gguf_package = pytest.importorskip("gguf")

from tests.support import traces  # noqa: E402
from tests.support.gguf_files import random_rows, rewrite  # noqa: E402
from tests.support.program import listed, make_model, record, refusal  # noqa: E402

Type = gguf_package.GGMLQuantizationType
NAMES = "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL"
TYPES = [Type[name] for name in NAMES.split()]
WITHOUT_KERNELS = "IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 MXFP4 NVFP4"
ROWS, WIDTH = 64, 512


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = ("--layers", 1, "--hidden", WIDTH, "--ffn", 32, "--vocab", ROWS)
    return make_model(tmp_path_factory.mktemp("model") / "wide.gguf", *sizes)


@pytest.mark.parametrize(
    "backend", [("--backend", "reference"), ("--isa", "auto"), ("--isa", "portable")]
)
@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_decodes_exactly_as_the_package_does(wide, tmp_path, kind, backend):
    rows, _ = random_rows(kind, ROWS, WIDTH)
    model = rewrite(wide, tmp_path / "m.gguf", tensors={"token_embd.weight": (rows, kind)})
    trace = record(
        model, tmp_path / "t.h5", "--tokens", listed(range(ROWS)), "--sites", "embed", *backend
    )
    np.testing.assert_array_equal(traces.read(trace)["embed"], gguf_package.dequantize(rows, kind))


def test_no_type_of_the_package_is_left_out():
    decoded = {kind.name for kind in gguf_package.quants._type_traits}
    assert decoded <= {*NAMES.split(), *WITHOUT_KERNELS.split()}


@pytest.mark.parametrize("name", WITHOUT_KERNELS.split())
def test_the_reference_alone_decodes_the_other_types(tmp_path, name):
    """So many blocks draw every entry of the largest codebook."""
    sizes = ("--layers", 1, "--hidden", WIDTH, "--ffn", 32, "--vocab", 8 * ROWS, "--tied")
    rows, _ = random_rows(Type[name], 8 * ROWS, WIDTH)
    plain = make_model(tmp_path / "plain.gguf", *sizes)
    model = rewrite(plain, tmp_path / "m.gguf", tensors={"token_embd.weight": (rows, Type[name])})
    tokens = ("--tokens", listed(range(len(rows))))
    trace = record(model, tmp_path / "t.h5", *tokens, "--sites", "embed")
    expected = gguf_package.dequantize(rows, Type[name])
    np.testing.assert_array_equal(traces.read(trace)["embed"], expected)
    assert f"weights of type {name.lower()}, so give" in refusal("verify", model)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"llama.expert_count": 8}, {}, "mixtures of experts"),
        ({"llama.attention.kv_lora_rank": 512}, {}, "latent attention"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "clamp_kqv"),
        ({"llama.attention.head_count_kv": [4, 2]}, {}, "is a list"),
        ({}, {"blk.0.attn_sinks.weight": np.zeros(8, np.float32)}, "attn_sinks"),
        ({}, {"output.weight": (np.zeros((ROWS, 584), np.uint8), Type.Q8_K)}, "Q8_K"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(wide, tmp_path, settings, tensors, message):
    assert message in refusal("verify", rewrite(wide, tmp_path / "m.gguf", settings, tensors))


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
def test_the_cache_quantises_as_the_package_does(gguf, tmp_path, kind):
    """A first token attends only to itself, so its context is its cached values."""
    arrays = traces.read(record(gguf, tmp_path / "t.h5", "--tokens", 7, "--kv", kind.name.lower()))
    for layer in range(4):
        values = arrays[f"layers/{layer}/v_proj"].reshape(1, -1)
        cached = gguf_package.dequantize(gguf_package.quantize(values, kind), kind)
        np.testing.assert_array_equal(
            arrays[f"layers/{layer}/attn_context"][:, ::2].reshape(1, -1), cached
        )
