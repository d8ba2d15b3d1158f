import pytest

from tests.support import traces
from tests.support.families import RECIPES, configure
from tests.support.program import first, judge, make_model, passes, place, record, refusal, run

WEIGHT_TYPES = ["q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl"]


@pytest.mark.parametrize("name", RECIPES)
def test_both_forms_are_one_model_and_pass(tmp_path, name):
    folder = make_model(tmp_path / "m", *RECIPES[name], "--type", "bf16")
    gguf = make_model(tmp_path / "m.gguf", *RECIPES[name], "--type", "bf16")
    for model, precision in ((folder, "f32"), (gguf, "f32"), (gguf, "f16"), (folder, "bf16")):
        assert passes("verify", model, "--precision", precision)["coverage"]["unjudged"] == []
    expected = record(folder, tmp_path / "e.h5", "--backend", "reference")
    passes("diff", expected, record(gguf, tmp_path / "a.h5"), "--atol", 2e-4)
    assert judge("diff-models", folder, gguf)["findings"] == []


@pytest.mark.parametrize("weights", WEIGHT_TYPES)
def test_every_weight_type_passes_and_stays_near_its_source(tmp_path, weights):
    sizes = ("--family", "phi3", "--layers", 1, "--hidden", 256, "--ffn", 512)
    model = make_model(tmp_path / "m.gguf", *sizes, "--type", weights)
    passes("verify", model)
    assert judge("diff-models", make_model(tmp_path / "m", *sizes), model)["findings"] == []


@pytest.mark.parametrize(
    ("name", "fault", "where", "position"),
    [
        ("qwen2", "bias-dropped@1", (1, "q_proj"), 0),
        ("mistral", "window-ignored@2", (2, "attn_probs"), 12),
        ("gemma2", "softcap-missing@1", (1, "attn_scores"), 0),
        ("gemma2", "softcap-missing@all:logits", (None, "logits"), 0),
        ("gemma2", "embed-scale=1", (None, "embed"), 0),
        ("gemma2", "norm-gain-offset@3:ffn_post_norm", (3, "ffn_post_norm"), 0),
        ("gemma3", "norm-gain-offset@5:k_norm", (5, "k_norm"), 0),
        ("phi3-partial", "rope-pairing@0", (0, "q_rope"), 1),
        ("phi3", "weight-transposed@1:ffn_up", (1, "ffn_up"), 0),
    ],
)
def test_a_fault_in_a_feature_is_placed(tmp_path, name, fault, where, position):
    found = first("verify", make_model(tmp_path / "m", *RECIPES[name]), "--inject", fault)
    assert (place(found), found["position"]) == (where, position)


def test_gemma2_can_be_made_without_the_features_that_gguf_assumes(tmp_path):
    recipe = ("--family", "gemma2", "--score-cap", 0, "--logit-cap", 0, "--window", 0)
    forms = [make_model(tmp_path / name, *recipe) for name in ("m", "m.gguf")]
    assert judge("diff-models", *forms)["findings"] == []


def test_scores_behind_the_window_are_not_judged(tmp_path):
    model = make_model(tmp_path / "m", *RECIPES["mistral"])
    expected, actual = record(model, tmp_path / "e.h5"), record(model, tmp_path / "a.h5")
    with traces.editing(actual) as (arrays, _):
        arrays["layers/0/attn_scores"][20, :, :9] = -1e30
    passes("diff", expected, actual, "--exact")
    passes("check", actual)
    with traces.editing(actual) as (arrays, _):
        arrays["layers/0/attn_scores"][20, :, 9] = -1e30
    first("diff", expected, actual, "--exact")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixtures of experts"),
        ({"model_type": "deepseek_v2", "kv_lora_rank": 512}, "latent attention"),
        ({"model_type": "mamba", "state_size": 16}, "state-space models"),
        ({"sliding_window": 12}, "'sliding_window' is not supported for llama"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["chunked_attention"] * 4}, "'chunked_attention'"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.MyModel"}}, "code of its own"),
        ({"rope_scaling": {"type": "yarn", "long_factor": [1]}}, "'longrope'"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(tmp_path, settings, message):
    assert message in refusal("verify", configure(make_model(tmp_path / "m"), **settings))


def test_a_model_may_be_named_by_its_id_in_the_cache(tmp_path):
    repository = tmp_path / "hub" / "models--acme--tiny-1.5"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("abc123")
    (repository / "snapshots").mkdir()
    make_model(make_model(repository / "snapshots" / "abc123") / "q.gguf")
    options = {"env": {"HF_HOME": str(tmp_path)}, "cwd": tmp_path}
    for name in ("acme/tiny-1.5", "acme/tiny-1.5/q.gguf"):
        assert run("verify", name, **options).returncode == 0
    for variables in (
        {"HF_HOME": "~", "HOME": str(tmp_path)},
        {"HF_HUB_CACHE": "~/hub", "HOME": str(tmp_path)},
        {"HF_HUB_CACHE": "$ROOT/${LAST}b", "ROOT": str(tmp_path), "LAST": "hu"},
    ):
        assert run("verify", "acme/tiny-1.5", env=variables, cwd=repository).returncode == 0
    assert refusal("verify", "acme/other", **options).endswith("run: hf download acme/other\n")
    assert "hf download acme/tiny-1.5 r.gguf\n" in refusal(
        "verify", "acme/tiny-1.5/r.gguf", **options
    )
    for path in ("models/absent.gguf", "acme/$(date)", "./acme/other"):
        assert "no such file or folder; give a GGUF" in refusal("verify", path, **options)
