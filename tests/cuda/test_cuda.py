from pathlib import Path

import pytest

from scripts import fault_matrix
from tests.support.families import RECIPES
from tests.support.gpus import require_precision, usable
from tests.support.program import (
    first,
    ids,
    judge,
    listed,
    make_model,
    passes,
    place,
    record,
    refusal,
)

CUDA = ("--backend", "cuda")
PRECISIONS = ["f32", "tf32", "f16", "bf16"]
TYPES = "f32 f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl".split()  # noqa: SIM905


def gate_passes(folder, models, rows, steps):
    """Every model in every precision, in one process: starting CUDA takes longer than a case."""
    names = [f"m{index}" for index in range(len(models))]
    lines = [f"models.{name} = '{path}'" for name, path in zip(names, models, strict=True)]
    lines.append(
        f"inputs.ids = {{ tokens = {[7 * i % 500 for i in range(rows)]}, steps = {steps} }}"
    )
    lines.append(f"[[cases]]\nmodels = {names}\ninputs = 'ids'\nbackends = 'cuda'")
    precisions = usable(PRECISIONS)
    lines.append(f"precisions = {precisions}\ncaches = 'f32'")
    (folder / "gate.toml").write_text("\n".join(lines))
    cases = passes("gate", folder / "gate.toml", "--threads", 2)["gate"]["cases"]
    assert len(cases) == len(precisions) * len(models)


@pytest.mark.parametrize("flags", [CUDA, ("--products", "cublas")])
def test_without_a_gpu_naming_one_is_an_error(gguf, flags):
    assert "not available: " in refusal("verify", gguf, *flags)


def test_q8_is_refused_by_name(gguf):
    message = refusal("verify", gguf, *CUDA, "--precision", "q8")
    if "built without CUDA" in message:
        pytest.skip("needs a build with CUDA")
    assert "cannot compute in q8" in message


@pytest.mark.parametrize("part", range(3))
def test_every_family(slow_gpu, tmp_path, part):
    recipes = list(RECIPES.items())[part::3]
    models = [make_model(tmp_path / f"{name}.gguf", *recipe) for name, recipe in recipes]
    gate_passes(tmp_path, models, 40, [28, 10, 1])


def test_windows_and_caps_on_tensor_cores(slow_gpu, tmp_path):
    recipe = ("--family", "gemma2", "--layers", 2, "--score-cap", 3, "--window", 50)
    models = [make_model(tmp_path / f"{n}.gguf", *recipe, "--head-dim", n) for n in (64, 128, 256)]
    gate_passes(tmp_path, models, 200, [150, 48, 1])


def test_windows_caps_biases_and_norms_of_heads(gpu, tmp_path):
    shape = ("--layers", 2, "--hidden", 64, "--ffn", 48, "--heads", 4, "--kv-heads", 1)
    job = (*CUDA, "--precision", usable(PRECISIONS)[-1], "--steps", "30,9,1")
    for family in (("gemma2", "--score-cap", 3), ("qwen2",), ("qwen3",)):
        model = make_model(
            tmp_path / f"{family[0]}.gguf", *shape, "--head-dim", 64, "--family", *family
        )
        passes("verify", model, *job)


@pytest.mark.parametrize("part", range(2))
def test_every_weight_type(slow_gpu, tmp_path, part):
    shape = ("--layers", 1, "--hidden", 256, "--ffn", 1280)
    models = [make_model(tmp_path / f"{t}.gguf", *shape, "--type", t) for t in TYPES[part::2]]
    gate_passes(tmp_path, models, 32, [28, 3, 1])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_stories_in_steps_of_512_28_and_1(slow_gpu, stories, precision):
    require_precision(precision)
    job = ("--tokens", listed(7 * i % 512 for i in range(544)), "--steps", "512,28,1")
    passes("verify", stories / "stories260K.gguf", *CUDA, "--precision", precision, *job)


def test_stories_gives_the_tokens_of_transformers(slow_gpu, stories):
    known = [
        int(word) for word in (stories / "greedy-200.txt").read_text().replace(",", " ").split()
    ]
    job = ("--tokens", known[0], "-n", len(known) - 1, "--ids")
    assert ids("generate", stories / "hf", *CUDA, *job) == known


@pytest.mark.parametrize("fault", fault_matrix.PLANS)
def test_every_fault_is_placed_and_named(slow_gpu, tmp_path, fault):
    precision = "f32" if fault == "norm-eps" else usable(PRECISIONS)[-1]
    trial = fault_matrix.Trial(tmp_path, fault_matrix.PLANS[fault][1], fault, precision, 7, "cuda")
    trial.make_model()
    assert fault_matrix.outcomes(trial, "every site") == ["planted", "placed", "named"]


def test_a_mixed_cache_hides_no_fault(slow_gpu, gguf):
    verdict = passes("verify", gguf, *CUDA, "--kv", "mixed")
    assert any("quantised and then read" in note for note in verdict["notes"])
    found = first("verify", gguf, *CUDA, "--kv", "mixed", "--inject", "attn-scale=0.2501@2")
    assert place(found) == (2, "attn_scores")


def test_scores_come_from_a_pass_that_changes_nothing(gpu, gguf, tmp_path):
    job = (*CUDA, "--precision", usable(PRECISIONS)[-1])
    with_scores = record(gguf, tmp_path / "all.h5", *job)
    without = record(gguf, tmp_path / "some.h5", *job, "--sites", "attn_context,logits")
    passes("diff", without, with_scores, "--exact")


def test_auto_takes_the_gpu_only_for_what_it_can_do(gpu, gguf):
    assert "cuda" in passes("verify", gguf)["run"]["candidate"]
    for flags in (("--precision", "q8"), ("--isa", "portable")):
        assert "avx" in passes("verify", gguf, *flags)["run"]["candidate"]


def test_a_long_job_is_judged_with_cublas(gpu, gguf):
    job = ("--tokens", listed(range(400)), "--layers", 1, "--products", "cublas")
    verdict = judge("verify", gguf, "--backend", "avx", *job, "--inject", "tail-skipped@1:ffn_up")
    assert (verdict["run"]["products"], place(verdict["first"])) == ("cublas", (1, "ffn_up"))


def test_too_little_memory(gpu, tmp_path):
    model = make_model(tmp_path / "wide.gguf", "--layers", 1, "--head-dim", 2048, "--context", 0)
    message = refusal("bench", model, *CUDA, "--depth", 16_000_000)
    assert "too little memory" in message


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("model", "rows", "steps"),
    [
        ("1b", 542, "512,28,1"),
        ("8b", 542, "512,28,1"),
        ("1b-2-layers", 4096, "512,512,512,512,512,512,512,482,28,1"),
        ("8b-2-layers", 4096, "512,512,512,512,512,512,512,482,28,1"),
    ],
)
def test_large_models(large_models, model, rows, steps, precision):
    require_precision(precision)
    job = ("--tokens", listed(7 * i % 30000 for i in range(rows)), "--steps", steps)
    flags = (*CUDA, "--precision", precision, "--products", "cublas")
    verdict = passes("verify", Path(large_models) / model, *flags, *job)
    assert (verdict["run"]["products"], verdict["coverage"]["unjudged"]) == ("cublas", [])
