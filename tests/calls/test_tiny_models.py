"""Calls of tiny random models: what a dump of them may hold, and what a finding says."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest

from tests.support.program import first, output, passes, refusal, run

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import lockstep  # noqa: E402
from scripts import tiny_towers  # noqa: E402
from scripts.tower_survey import judged  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::lockstep.TakenOnTrust")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    home = tmp_path_factory.mktemp("towers")

    def load(kind, dtype=torch.float32):
        folder = home / kind / "model"
        if not folder.exists():
            tiny_towers.save(kind, folder)
        return tiny_towers.load(folder, dtype), folder

    return load


def recorded(model, dump, work=None):
    work = work or tiny_towers.runner_of(model)
    with torch.no_grad(), lockstep.record(model, dump):
        work()
    return dump


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "kind", ["bert", "bart", "gemma3", "qwen2_5_vl", "llava", "wav2vec2", "clip"]
)
def test_a_correct_run_passes(tiny, kind, dtype):
    model, folder = tiny(kind, dtype)
    verdict = judged(model, tiny_towers.runner_of(model), folder)
    assert verdict["verdict"] == "pass" and verdict["coverage"]["judged"] > 20


def test_a_finding_names_the_tower_the_head_and_the_patch(tiny, tmp_path):
    model, _ = tiny("gemma3")
    path = next(
        path
        for path, _ in model.named_modules()
        if "vision" in path and path.endswith("1.self_attn.out_proj")
    )

    def spoil(_, arguments):
        context = arguments[0].clone()
        context[:, 12:, 32:48] *= 2
        return (context,)

    model.get_submodule(path).register_forward_pre_hook(spoil)
    text = run("check", recorded(model, tmp_path)).stdout
    assert "DIVERGED at layer 1, model.vision_tower" in text and "head 2 (of 4)" in text
    assert "patch: the last 4 of 16 (12-15)" in text and "image 0, patch 1" in text


def test_an_images_tokens_must_see_each_other(tiny):
    model, folder = tiny("gemma3")
    inputs, forward = tiny_towers.inputs_for(model), model.model.forward
    with patch.object(
        model.model,
        "forward",
        lambda *rest, **named: forward(*rest, **named | {"token_type_ids": None}),
    ):
        finding = judged(model, lambda: model(**inputs), folder)["first"]
    assert (finding["layer"], finding["site"]) == (
        0,
        "model.language_model.layers.self_attn.o_proj.in",
    )


def test_padding_must_be_masked(tiny):
    model, folder = tiny("bert")
    work = tiny_towers.runner_of(model)
    model.encoder.register_forward_pre_hook(
        lambda _, rest, named: (rest, named | {"attention_mask": None}), with_kwargs=True
    )
    finding = judged(model, work, folder)["first"]
    assert finding["module"] == "encoder.layer.0.attention.self"
    assert finding["pattern"]["axes"][0]["range"] == [1, 1]


def test_rows_of_padding_may_hold_anything(tiny):
    model, folder = tiny("bert")
    is_real = tiny_towers.inputs_for(model)["attention_mask"][..., None]
    for module in model.encoder.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, y: y * is_real)
    assert judged(model, tiny_towers.runner_of(model), folder)["verdict"] == "pass"


def test_a_batch_of_images_that_is_padded_on_the_left(tiny):
    model, folder = tiny("llava")
    inputs = {name: torch.cat([one, one]) for name, one in tiny_towers.inputs_for(model).items()}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][1, :2] = 0
    verdict = judged(model, lambda: model.generate(**inputs, max_new_tokens=3), folder)
    assert verdict["verdict"] == "pass"


def test_the_encoders_padding_frees_no_row_of_the_decoder(tiny):
    model, folder = tiny("bart")
    inputs = tiny_towers.inputs_for(model) | {"decoder_input_ids": torch.full((2, 12), 7)}
    scale = torch.where(inputs["attention_mask"][..., None] == 1, 1, 1.1)
    model.model.decoder.layers[1].fc2.register_forward_hook(lambda _, __, y: y * scale)
    finding = judged(model, lambda: model(**inputs), folder)["first"]
    assert finding["module"] == "model.decoder.layers.1.fc2"


def test_a_cache_of_cross_attention_is_held_to_the_uncached_pass(tiny):
    model, folder = tiny("bart")

    def spoil(_, __, result):
        result.past_key_values.cross_attention_cache.layers[1].values[:, 0] *= 1.1

    model.register_forward_hook(spoil)
    finding = judged(model, tiny_towers.runner_of(model), folder)["first"]
    assert (finding["layer"], finding["site"]) == (
        1,
        "model.decoder.layers.encoder_attn.out_proj.in",
    )
    assert finding["heads"] == [0] and finding["pattern"]["axes"][1]["range"] == [1, 3]


def test_calls_of_other_shapes_and_of_one_tower(tiny):
    model, folder = tiny("bart")

    def work():
        tiny_towers.runner_of(model)()
        model.get_encoder()(input_ids=torch.tensor([[5, 6, 7]]))
        model(encoder_outputs=(torch.randn(1, 4, 64),), decoder_input_ids=torch.tensor([[1, 9]]))

    sites = {one["site"] for one in judged(model, work, folder)["sites"]}
    assert {"logits", "last_hidden_state.request1", "logits.request2"} <= sites


def test_a_dump_by_hand_is_paired_by_value(tiny, tmp_path):
    model, folder = tiny("vit")
    inputs, step = tiny_towers.inputs_for(model), tmp_path / "step0"
    step.mkdir()
    model.layers[1].mlp.fc2.register_forward_hook(lambda _, __, y: y * 1.05)
    for index, module in enumerate(
        one for one in model.modules() if isinstance(one, torch.nn.Linear | torch.nn.LayerNorm)
    ):
        module.register_forward_hook(
            lambda _, __, y, i=index: np.save(step / f"mine{i}", y[0].numpy())
        )
    with torch.no_grad():
        np.save(step / "last_hidden_state", model(**inputs).last_hidden_state.numpy())
    np.save(step / "pixel_values", inputs["pixel_values"].numpy())
    assert first("check", tmp_path, "--model", folder)["module"] == "layers.1.mlp.fc2"


def test_mishaps_give_no_plain_pass(tiny, tmp_path):
    model, folder = tiny("bart")
    dump = recorded(model, tmp_path / "dump")
    output("export", dump, "-o", tmp_path / "trace.h5")
    assert "layers/1/model.encoder.layers.fc1" in output("show", tmp_path / "trace.h5")
    logits = dump / "step4" / "logits.npy"
    np.save(logits, np.load(logits) * 2)
    assert "has changed since it was recorded" in lockstep.check(dump)["warnings"][0]
    logits.unlink()
    assert "lacks" in refusal("check", dump)
    shutil.rmtree(dump / "step2")
    assert "there is no step 2" in refusal("check", dump)


def test_beams_are_refused_and_leave_the_dump_unfinished(tiny, tmp_path):
    model, _ = tiny("bart")
    with pytest.raises(ValueError, match="num_beams=1"):
        recorded(
            model,
            tmp_path,
            lambda: model.generate(
                torch.tensor([[5, 6]]), num_beams=2, max_new_tokens=3, decoder_start_token_id=1
            ),
        )
    assert "finish" in refusal("check", tmp_path)


def test_a_model_that_is_given_only_text_is_judged_by_token(tiny, tmp_path):
    model, _ = tiny("gemma3")
    dump = recorded(
        model, tmp_path, lambda: model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3)
    )
    assert "class" not in json.loads((dump / "meta.json").read_text())
    assert passes("check", dump)["coverage"]["of_tokens"]
