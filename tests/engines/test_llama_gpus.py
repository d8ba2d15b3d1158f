"""Each rounding of llama.cpp's GPU backends, by an imitation of its kernel."""

import json
import subprocess

import numpy as np
import pytest

from tests.support.llama_cpp import CAPTURE, on_each_build
from tests.support.program import judge, listed, make_model, place

gguf = pytest.importorskip("gguf")

from tests.support import gpu_kernels as kernels  # noqa: E402
from tests.support.gguf_files import random_rows, rewrite  # noqa: E402
from tests.support.gpu_kernels import bf16, f16  # noqa: E402
from tests.support.tiny_ggufs import tiny_gguf  # noqa: E402

HEAD, VOCAB = 128, 64
# A device, and ggml's version.
CPU = "cpu", "1.0.0"
CUDA = "CUDA0 (NVIDIA H100 80GB HBM3)", "1.0.0"
OLD_CUDA = CUDA[0], "0.12.0"
BLACKWELL = "CUDA0 (NVIDIA GeForce RTX 5090)", "1.0.0"
ADA = "CUDA0 (NVIDIA RTX 5000 Ada Generation)", "1.0.0"
METAL = "MTL0 (Apple M3)", "1.0.0"
OLD_METAL = "Metal", "0.9.4"
VULKAN = "Vulkan0 (AMD Radeon RX 7600)", "1.0.0"
ROCM = "ROCm0 (AMD Instinct MI210)", "1.0.0"
UNKNOWN = "SYCL0 (Intel Arc)", "1.0.0"


def state_device(dump, device, meta):
    name, version = device
    numerics = meta["numerics"] | {"ggml_gpu_kernels": name != "cpu"}
    stated = {"device": name, "engine": f"llama.cpp, with ggml {version}", "numerics": numerics}
    (dump / "meta.json").write_text(json.dumps(meta | stated))


class Layer:
    """The first layer of a Llama with one head, as far as a test has computed it."""

    def __init__(self, home, kind, rows, width=4096, spread=1.3):
        is_made = kind in ("f32", "f16", "q8_0", "q4_0", "q5_0", "q4_1", "q2_k", "q4_k", "q6_k")
        sizes = "--hidden", width, "--heads", 1, "--kv-heads", 1, "--head-dim", HEAD, "--ffn", 256
        others = "--layers", 1, "--vocab", VOCAB, "--untied", "--qk-spread", spread
        plain = make_model(
            home / "plain.gguf", *sizes, *others, "--type", kind if is_made else "f32"
        )
        # Heavy tails, as trained models have.
        table = np.random.default_rng(0).standard_t(4, (VOCAB, width)).astype(np.float32)
        changed = {"token_embd.weight": table}
        if not is_made:
            blocks = gguf.GGMLQuantizationType[kind.upper()]
            changed["blk.0.attn_q.weight"] = random_rows(blocks, HEAD, width, 0, 30)
        self.model, self.dump = rewrite(plain, home / "m.gguf", tensors=changed), home / "dump"
        self.tensors = {one.name: one for one in gguf.GGUFReader(self.model).tensors}
        self.tokens, self.rows = np.arange(VOCAB), rows
        x = table.astype(np.float64)
        x *= self.weights("attn_norm").values / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5)
        self.sites = {"attn_norm": x}

    def weights(self, name):
        return kernels.Weights(self.tensors[f"blk.0.{name}.weight"])

    def __getitem__(self, site):
        return self.sites[site].astype(np.float32).astype(np.float64)

    def project_and_turn(self, error=0.0):
        for name in "qkv":
            self.sites[f"{name}_proj"] = self["attn_norm"] @ self.weights(f"attn_{name}").values.T
        angles = self.tokens[:, None] * 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD)
        off = np.random.default_rng(0).choice([-error, error], (2, *angles.shape))
        turn = np.exp(1j * angles) + off[0] + 1j * off[1]
        for name in "qk":
            self.sites[f"{name}_rope"] = (self[f"{name}_proj"].view(complex) * turn).view(float)

    def first_wrong(self, device, cache="f16", attention="fused"):
        for step, first in enumerate(range(0, VOCAB, self.rows)):
            (self.dump / f"step{step}").mkdir(parents=True, exist_ok=True)
            files = {f"layers.0.{site}": self[site].astype(np.float32) for site in self.sites}
            for name, values in (files | {"tokens": self.tokens}).items():
                np.save(self.dump / f"step{step}" / name, values[first : first + self.rows])
        numerics = {"ggml_kernels": True, "attention": attention}
        state_device(self.dump, device, {"precision": "f32", "kv": cache, "numerics": numerics})
        verdict = judge("check", self.dump, "--model", self.model, "--allow-partial")
        assert verdict["verdict"] != "error", verdict["error"]
        return verdict["first"] and place(verdict["first"])[1]


def same(x):
    return x


# The weights' type, the rows of a step, the kernel, where it is right, and where it is a fault.
PRODUCTS = [
    ("q4_0", 1, kernels.in_8_bits(32, True), OLD_CUDA, CUDA),
    ("q5_0", 8, kernels.in_8_bits(32, True), OLD_CUDA, METAL),
    ("q4_1", 32, kernels.in_8_bits(32, True), OLD_CUDA, CUDA),
    ("q4_k", 32, kernels.in_8_bits(32, True), OLD_CUDA, CUDA),
    ("q2_k", 32, kernels.in_8_bits(64, True), OLD_CUDA, CUDA),
    ("q4_0", 1, kernels.in_8_bits(32, False), CUDA, CPU),
    ("q4_k", 32, kernels.in_8_bits(32, False), CUDA, METAL),
    ("q2_k", 32, kernels.in_8_bits(64, False), CUDA, METAL),
    ("q6_k", 32, kernels.in_8_bits_with_f32_scales, CUDA, METAL),
    ("f32", 4, kernels.with_factors(kernels.cut_to_tf32, kernels.cut_to_tf32), CUDA, OLD_METAL),
    ("mxfp4", 32, kernels.in_mxfp4, BLACKWELL, ADA),
    ("nvfp4", 32, kernels.in_nvfp4, BLACKWELL, CUDA),
    ("f16", 32, kernels.summed_in_f16(8), CUDA, METAL),
    ("tq2_0", 32, kernels.summed_in_f16(16), CUDA, METAL),
    ("q8_0", 32, kernels.summed_in_f16(1), VULKAN, CUDA),
    ("q8_0", 32, kernels.summed_in_f16(1), ROCM, METAL),
    ("q8_0", 32, kernels.summed_in_f16(1), UNKNOWN, CPU),
    ("iq1_m", 32, kernels.with_factors(bf16, bf16), CUDA, METAL),
    ("f32", 32, kernels.with_factors(f16, f16), OLD_METAL, CPU),
    ("q4_k", 32, kernels.with_factors(f16, f16), OLD_METAL, CPU),
    ("q4_k", 4, kernels.with_factors(same, f16), METAL, OLD_METAL),
    ("q4_0", 1, kernels.offset_taken_off_last, OLD_METAL, None),
]


@pytest.mark.parametrize(("kind", "rows", "kernel", "right_on", "wrong_on"), PRODUCTS)
def test_a_product(tmp_path, kind, rows, kernel, right_on, wrong_on):
    layer = Layer(tmp_path, kind, rows)
    layer.sites["q_proj"] = kernel(layer["attn_norm"], layer.weights("attn_q"))
    assert layer.first_wrong(right_on) is None
    assert wrong_on is None or layer.first_wrong(wrong_on) == "q_proj"


@pytest.mark.parametrize(
    ("kind", "device", "factor"),
    [
        ("q4_k", CUDA, 1.005),
        ("q4_k", OLD_CUDA, 1.08),
        ("f16", CUDA, 1.08),
        ("f16", METAL, 1.001),
        ("q8_0", METAL, 1.005),
    ],
)
def test_a_product_that_is_too_large_fails(tmp_path, kind, device, factor):
    layer = Layer(tmp_path, kind, 32)
    layer.sites["q_proj"] = factor * layer["attn_norm"] @ layer.weights("attn_q").values.T
    assert layer.first_wrong(device) == "q_proj"


def test_fp8_weights_meet_fp8_inputs(tmp_path, monkeypatch):
    layer = Layer(tmp_path, "f32", 32)
    codes = np.random.default_rng(0).integers(0, 256, (HEAD, 4096), np.uint8) & 0xB7 | 8
    weights = np.where(codes > 127, -1, 1) * (1 + codes % 8 / 8) * 2.0 ** (codes // 8 % 16 - 7.0)
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 43, (1, 1))
    changed = {"blk.0.attn_q.weight": (codes, 43)}
    layer.model = rewrite(layer.model, tmp_path / "fp8.gguf", tensors=changed)
    steps = layer["attn_norm"].reshape(2, 32, -1)
    scale = abs(steps).max((1, 2), keepdims=True) / 448
    inputs = (kernels.in_bits(steps / scale, 4) * scale).reshape(VOCAB, -1)
    layer.sites["q_proj"] = inputs @ weights.T
    assert (layer.first_wrong(CUDA), layer.first_wrong(METAL)) == (None, "q_proj")


def test_fast_sines(tmp_path):
    layer = Layer(tmp_path, "f32", 32, 256)
    layer.project_and_turn(2**-21)
    assert (layer.first_wrong(CUDA), layer.first_wrong(CPU)) == (None, "q_rope")


@pytest.mark.parametrize("spread", [1.3, 4], ids=["usual scores", "scores near 48"])
@pytest.mark.parametrize(
    ("cache", "rows", "attention", "kernel", "right_on"),
    [
        ("f16", 32, "fused", kernels.cuda_tensor_cores, CUDA),
        ("q8_0", 32, "fused", kernels.cuda_tensor_cores, CUDA),
        ("f16", 1, "fused", kernels.cuda_vector_kernel, CUDA),
        ("q4_0", 1, "fused", kernels.cuda_vector_kernel_on_q4_0, CUDA),
        ("f16", 32, "eager", kernels.cuda_without_flash(bf16), CUDA),
        ("f16", 32, "eager", kernels.cuda_without_flash(kernels.cut_to_tf32), OLD_CUDA),
        ("f16", 32, "fused", kernels.metal_flash, METAL),
        ("q8_0", 32, "fused", kernels.metal_flash, METAL),
        ("bf16", 32, "fused", kernels.metal_flash_on_bf16, METAL),
    ],
)
def test_attention(tmp_path, cache, rows, attention, kernel, right_on, spread):
    layer = Layer(tmp_path, "f32", rows, 256, spread)
    layer.project_and_turn()
    k, v = (kernels.cached(layer[site], cache) for site in ("k_rope", "v_proj"))
    layer.sites["attn_context"] = kernel(layer["q_rope"], k, v, HEAD**-0.5)
    assert layer.first_wrong(right_on, cache, attention) is None
    if spread < 2:  # where one key takes all, the scale hardly matters
        layer.sites["attn_context"] = kernel(layer["q_rope"], k, v, 1.1 * HEAD**-0.5)
        assert layer.first_wrong(right_on, cache, attention) == "attn_context"


def recorded(model, dump, rows):
    job = ["--tokens", listed(range(rows)), "--observe=all"]
    subprocess.run([CAPTURE, "--model", model, "--output", dump, *job], check=True)
    (dump / "seal.json").unlink()
    meta = json.loads((dump / "meta.json").read_text())
    return meta | {"sealed": False}, json.loads((dump / "ggml-graph.json").read_text())


def file_of(dump, node):
    return dump / "step0" / f"layers.{node['layer']}.{node['site']}.npy"


def is_wrong(dump, node, device, meta):
    state_device(dump, device, meta)
    finding = judge("check", dump)["first"]
    return finding is not None and place(finding) == (node["layer"], node["site"])


@on_each_build
@pytest.mark.parametrize("op", ["SSM_SCAN", "GATED_DELTA_NET"])
def test_a_scan_in_chunks(tmp_path, op):
    model = tiny_gguf(tmp_path / "m.gguf", "mamba2" if op == "SSM_SCAN" else "qwen35")
    dump, tensors = tmp_path / "dump", {one.name: one for one in gguf.GGUFReader(model).tensors}
    meta, graph = recorded(model, dump, 150)
    scan = next(node for node in graph["nodes"] if node["op"] == op)

    def source(slot):
        """By row, head and column."""
        view = scan["sources"][slot]
        columns, heads = (np.arange(view["shape"][n]) * view["strides"][n] for n in (0, 1))
        values = np.load(file_of(dump, graph["nodes"][view["node"]])).astype(np.float64)
        return values[:, view["offset"] + heads[:, None] + columns]

    def in_two_parts(x):
        return bf16(x) + bf16(x - bf16(x))

    if op == "SSM_SCAN":
        step = np.log1p(np.exp(source(2)[:, 0]))
        decay = step * tensors["blk.0.ssm_a"].data.ravel()
        inputs = source(5).repeat(2, 1), source(4).repeat(2, 1), source(1), decay, step
        way = f16, False
    else:
        q, k = (np.tile(source(slot), (1, 4 // source(slot).shape[1], 1)) for slot in (0, 1))
        inputs = q / np.sqrt(32), k, source(2), source(3)[..., 0], source(4)[..., 0]
        way = in_two_parts, True
    heads = [kernels.scan_in_chunks(*(one[:, head] for one in inputs), *way) for head in range(4)]
    np.save(file_of(dump, scan), np.hstack(heads).astype(np.float32))
    assert (is_wrong(dump, scan, CUDA, meta), is_wrong(dump, scan, METAL, meta)) == (False, True)


@on_each_build
def test_a_node_may_forbid_a_sum_in_f16(tmp_path):
    dump = tmp_path / "dump"
    meta, graph = recorded(tiny_gguf(tmp_path / "m.gguf", "gpt2", quantised=True), dump, 32)
    product = next(node for node in graph["nodes"] if node["op"] == "MUL_MAT")
    x = np.load(file_of(dump, graph["nodes"][product["sources"][1]["node"]]))
    name = graph["nodes"][product["sources"][0]["node"]]["name"]
    (weights,) = (one for one in gguf.GGUFReader(tmp_path / "m.gguf").tensors if one.name == name)
    summed = kernels.summed_in_f16(1)(x, kernels.Weights(weights))
    np.save(file_of(dump, product), (1.004 * summed).astype(np.float32))
    assert not is_wrong(dump, product, VULKAN, meta)
    product["settings"][0] = 10
    (dump / "ggml-graph.json").write_text(json.dumps(graph))
    assert is_wrong(dump, product, VULKAN, meta)
