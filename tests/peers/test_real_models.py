import pytest

from tests.support.program import first, output, passes, place, record

PROMPT = "Once upon a time, there was a little girl named Lily. She loved to play outside."
FAULTS = {
    "weight-transposed": "q_proj",
    "rope-same-position": "q_rope",
    "cache-stride": "attn_scores",
    "cache-overread": "attn_probs",
    "attn-scale": "attn_scores",
    "gqa-mapping": "attn_scores",
}


@pytest.mark.parametrize("backend", ["reference", "avx"])
@pytest.mark.parametrize("form", ["stories260K.gguf", "hf"])
def test_stories_greedy_tokens(stories, form, backend):
    job = ("--tokens", 1, "-n", 199, "--ids", "--backend", backend)
    assert output("generate", stories / form, *job) == (stories / "greedy-200.txt").read_text()


def test_stories_text(stories):
    job = (stories / "stories260K.gguf", "--prompt", "Once upon a time")
    assert output("tokenize", *job) == "1,403,407,261,378\n"
    assert output("generate", *job, "-n", 40).startswith(PROMPT[:-1])


def test_stories_is_one_model_in_both_forms(stories, tmp_path):
    expected = record(stories / "hf", tmp_path / "e.h5", "--backend", "reference")
    passes("diff", expected, record(stories / "stories260K.gguf", tmp_path / "a.h5"))


@pytest.mark.parametrize("sites", ["all", "layer_out"])
@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
def test_stories_passes(stories, precision, sites):
    job = ("--prompt", PROMPT, "-n", 100, "--precision", precision, "--sites", sites)
    passes("verify", stories / "stories260K.gguf", *job)


@pytest.mark.parametrize(("fault", "site"), FAULTS.items())
def test_stories_faults_are_placed(stories, fault, site):
    for layer in range(5):
        job = ("--prompt", PROMPT, "--inject", f"{fault}@{layer}")
        assert place(first("verify", stories / "stories260K.gguf", *job)) == (layer, site)


def test_smollm2_passes(smollm2):
    coverage = passes("verify", smollm2, "--prompt", PROMPT, "-n", 2)["coverage"]
    assert (coverage["judged"], coverage["reaches_logits"]) == (30 * 17 + 3, True)


@pytest.mark.parametrize(("fault", "site"), FAULTS.items())
def test_smollm2_faults_are_placed(smollm2, fault, site):
    job = ("--prompt", PROMPT, "--inject", f"{fault}@17")
    assert place(first("verify", smollm2, *job)) == (17, site)
