"""What `auto` makes of cards that are old, small, slow or broken."""

import pytest

from tests.support.manifests import one_block
from tests.support.program import listed, make_model, passes, refusal, run

SHORT = ("--tokens", listed(range(6)), "--steps", 6)
LONG = ("--tokens", listed(range(400)), "--layers", 1, "--backend", "avx", "--products", "auto")


@pytest.fixture
def card(emulated_gpu, monkeypatch):
    return lambda name: monkeypatch.setenv("CUDA_ON_CPU_CARD", name)


def backend_and_notes(*arguments):
    verdict = passes(*arguments)
    notes = [note for note in verdict["notes"] if "in place of cuda" in note]
    return verdict["run"]["candidate"].split()[1], notes


@pytest.mark.parametrize(
    ("name", "precision", "reason"),
    [
        ("old-driver", "f32", "driver supports CUDA 11.8"),
        ("busy", "f32", "opening the GPU"),
        ("no-cublas", "f32", "cuBLAS failed while starting"),
        ("volta", "f32", "sm_75 or later"),
        ("turing", "bf16", "bf16 needs sm_80"),
    ],
)
def test_only_auto_passes_over_a_gpu_and_it_says_why(card, gguf, name, precision, reason):
    card(name)
    command = ("verify", gguf, *SHORT, "--precision", precision)
    backend, [note] = backend_and_notes(*command)
    assert backend == "avx"
    assert reason in note
    assert reason in refusal(*command, "--backend", "cuda")


def test_tf32_has_nowhere_else_to_go(card, gguf):
    card("turing")
    assert "tf32 needs sm_80" in refusal("verify", gguf, "--precision", "tf32")


def test_without_a_gpu_there_is_nothing_to_say(emulated_gpu, gguf, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert backend_and_notes("verify", gguf, *SHORT) == ("avx", [])


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_turing_card_runs_f32_f16_and_the_products(card, tmp_path, precision):
    card("turing")
    model = make_model(tmp_path / "m.gguf", "--layers", 1, "--head-dim", 256)
    flags = ("--tokens", listed(range(20)), "--precision", precision, "--products", "cublas")
    assert backend_and_notes("verify", model, *flags) == ("cuda", [])


def test_the_cache_and_the_workspace_count(card, tmp_path):
    """The card has about 90 MB to spare. A token's cache takes 64 kB in the deep model."""
    card("small")
    shape = ("--hidden", 2, "--ffn", 2, "--heads", 1, "--kv-heads", 1, "--head-dim", 128)
    deep = make_model(tmp_path / "deep.gguf", *shape, "--layers", 64, "--context", 0)
    wide = make_model(tmp_path / "wide.gguf", "--hidden", 16, "--layers", 1, "--ffn", 16384)

    def bench(*arguments):
        result = run("bench", *arguments, "--decode", 0, "--repeats", 1)
        assert result.returncode == 0
        return "cuda (" in result.stdout, "GB of the GPU's memory" in result.stderr

    assert bench(deep, "--prefill", 1) == (True, False)
    assert bench(deep, "--prefill", 1, "--depth", 1600) == (False, True)
    assert bench(wide, "--prefill", 5) == (True, False)
    assert bench(wide, "--prefill", 400) == (False, True)


def test_a_gate_keeps_the_note(card, gguf, tmp_path):
    card("busy")
    manifest = one_block(tmp_path, gguf, backends="auto")
    assert "in place of cuda" in str(passes("gate", manifest)["gate"]["cases"][0])


@pytest.mark.parametrize(
    ("name", "products"),
    [("hopper", "cublas"), ("geforce", "openblas"), ("turing", "openblas"), ("busy", "openblas")],
)
def test_products_go_to_a_gpu_only_if_its_f64_is_fast(card, gguf, name, products):
    card(name)
    assert passes("verify", gguf, *LONG)["run"]["products"] == products


def test_wrong_products_from_cublas_judge_nothing(card, gguf, tmp_path):
    card("wrong-products")
    flags = (gguf, *SHORT, "--products", "cublas")
    assert "cuBLAS multiplied wrongly" in refusal("verify", *flags, "--backend", "avx")
    assert "cuBLAS multiplied wrongly" in refusal("golden", *flags, "-o", tmp_path / "golden.h5")
    assert not (tmp_path / "golden.h5").exists()


def test_the_environment_cannot_change_the_arithmetic_of_cublas(gpu, gguf, monkeypatch):
    monkeypatch.setenv("CUBLAS_EMULATE_SINGLE_PRECISION", "1")
    monkeypatch.setenv("CUBLAS_EMULATE_DOUBLE_PRECISION", "1")
    passes("verify", gguf, *SHORT, "--backend", "cuda", "--products", "cublas")
