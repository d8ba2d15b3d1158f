import json

import pytest

from tests.support.described import tiny_models
from tests.support.program import first, judge, make_model, passes, place, record, refusal
from tests.support.quantised import Checkpoint, dynamic_int8
from tests.support.transformers_runs import DTYPES, TOKENS, load, torch

peft = pytest.importorskip("peft")


def adapted(model, folder, **settings):
    """With an update as large as the weights, as if it had been trained hard."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(std=0.1)
        elif "magnitude" in name or "modules_to_save" in name:
            weight.data *= 1.2
    model.save_pretrained(folder)
    return model


KINDS = {
    "plain": {},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {"1.mlp.up_proj": 3},
    },
    "dora": {"use_dora": True},
    "dora on a table": {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]},
    "tables": {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_passes_merged_or_not(source, tmp_path, run, kind, precision):
    model = adapted(load(source, DTYPES[precision]), tmp_path / "lora", **KINDS[kind])
    options = ("--model", source, "--adapter", tmp_path / "lora")
    dump = run(model)
    assert passes("check", dump, *options)["coverage"]["missing"] == []
    assert judge("check", dump, "--model", source)["verdict"] == "diverged"
    passes("check", run(model.merge_and_unload()), *options)


@pytest.mark.parametrize("order", [1, -1])
def test_the_first_pattern_in_the_file_gives_alpha(source, tmp_path, run, order):
    adapted(load(source), tmp_path / "lora")
    file = tmp_path / "lora/adapter_config.json"
    patterns = dict([("1.mlp.up_proj", 3), ("up_proj", 20)][::order])
    file.write_text(json.dumps(json.loads(file.read_text()) | {"alpha_pattern": patterns}))
    model = peft.PeftModel.from_pretrained(load(source), file.parent)
    passes("check", run(model), "--model", source, "--adapter", file.parent)


@pytest.mark.parametrize("factor", [0, 0.5])
def test_a_wrong_weight_on_the_update_is_named(source, tmp_path, run, factor):
    model = adapted(load(source), tmp_path / "lora")
    model.base_model.model.model.layers[1].mlp.up_proj.scaling["default"] *= factor
    finding = first("check", run(model), "--adapter", tmp_path / "lora")
    assert (place(finding), finding["cause"]) == ((1, "ffn_up"), "adapter-scale")
    assert f"factor {factor}, the model says 1" in str(finding)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", ["gpt2", "olmo2", "phi3"])
def test_other_architectures(architecture, tmp_path):
    source = tiny_models.save(architecture, tmp_path / "source")
    model = adapted(tiny_models.load(source, "bf16"), tmp_path / "lora")
    options = ("--adapter", tmp_path / "lora")
    passes(
        "check", tiny_models.record_cached(model, tmp_path / "dump"), "--model", source, *options
    )
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert judge("diff-models", source, tmp_path / "merged", *options)["findings"] == []
    assert judge("diff-models", source, tmp_path / "merged")["verdict"] == "diverged"


def test_on_a_quantised_model(source, tmp_path, run):
    checkpoint = Checkpoint(source, tmp_path / "model", "gptq")
    dump = run(adapted(checkpoint.engine(), tmp_path / "lora"))
    passes("check", dump, "--model", checkpoint.folder, "--adapter", tmp_path / "lora")


def test_on_a_gguf_file_whose_rows_are_interleaved(folder, gguf, tmp_path, run):
    dump = run(adapted(load(folder), tmp_path / "lora"))
    options = ("--adapter", tmp_path / "lora")
    passes("check", dump, "--model", gguf, "--qk-order", "halves", *options)
    trace = record(gguf, tmp_path / "trace.h5", *options)
    assert "other weights" in refusal("check", trace)
    assert "an adapter, so give your own engine" in refusal("verify", gguf, *options)


def test_what_does_not_fit_is_refused(source, tmp_path):
    adapted(load(source), tmp_path / "lora")

    def refused(model=source, adapter=tmp_path / "lora"):
        return refusal("generate", model, "--tokens", "1", "--adapter", adapter)

    sizes = ("--hidden", 128, "--ffn", 256, "--heads", 4, "--kv-heads", 2)
    assert "do not make the model's" in refused(make_model(tmp_path / "a", "--hidden", 64))
    assert "layers.1." in refused(make_model(tmp_path / "b", *sizes, "--layers", 1))
    assert "adapter_config.json" in refused(adapter=source)
    config = tmp_path / "lora" / "adapter_config.json"
    config.write_text(json.dumps({"peft_type": "IA3"}))
    assert "'IA3' is not supported" in refused()


def test_a_gate_states_the_adapter_and_the_schemes(source, tmp_path, run):
    model = adapted(load(source), tmp_path / "lora")
    for name, module in model.named_modules():  # the adapter takes the inputs as they are
        if name.endswith("_proj.base_layer"):
            module.forward = lambda x, own=module.forward: own(dynamic_int8(0)(x))
    dump = run(model)
    manifest = f"""
        models.tuned = {{ path = "{source}", adapter = "lora" }}
        inputs.ids = {{ tokens = {TOKENS[:24]} }}
        engines.own = 'test -d "$LOCKSTEP_ADAPTER" && cp -r {dump}/. "$LOCKSTEP_DUMP"'
        [[cases]]
        models = "tuned"
        inputs = "ids"
        backends = "own"
        precisions = "f32"
        caches = "f32"
    """
    (tmp_path / "gate.toml").write_text(manifest)
    assert judge("gate", tmp_path / "gate.toml")["verdict"] == "diverged"
    (tmp_path / "gate.toml").write_text(manifest + 'activations = "int8:token"')
    assert judge("gate", tmp_path / "gate.toml")["verdict"] == "pass"


@pytest.mark.parametrize(
    "setting",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"use_dora": True},
        {"ensure_weight_tying": True},
        {"of_a_later_version": 3},
    ],
    ids=str,
)
def test_a_setting_that_is_not_reproduced_is_refused_by_name(source, tmp_path, setting):
    adapted(load(source), tmp_path / "lora")
    config = tmp_path / "lora" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    command = ("generate", source, "--tokens", "1", "--adapter", tmp_path / "lora")
    assert f"setting '{next(iter(setting))}'" in refusal(*command)
