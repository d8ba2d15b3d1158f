"""Trained encoders, encoder-decoders and models that see or hear, as their users run them."""

import pytest

from tests.support.media import cached, picture, sound
from tests.support.program import first, passes

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import lockstep  # noqa: E402

SENTENCES = ["A short one.", "translate English to German: The house is wonderful."]


def padded_sentences(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(
        SENTENCES, padding=True, return_tensors="pt"
    )


def speech(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return processor(sound(16000).mean(1), sampling_rate=16000, return_tensors="pt")


def pixels(folder):
    return transformers.AutoImageProcessor.from_pretrained(folder)(picture(), return_tensors="pt")


def question_on_an_image(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    return processor(text=text, images=[picture()], do_image_splitting=False, return_tensors="pt")


# By model: its class, its inputs, and a module in each tower and in the connector.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (
        "AutoModel",
        padded_sentences,
        ["encoder.layer.3.intermediate.dense"],
    ),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        padded_sentences,
        ["encoder.block.2.layer.1.DenseReluDense.wo", "decoder.block.4.layer.1.EncDecAttention.k"],
    ),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        speech,
        ["model.encoder.layers.1.fc1", "model.decoder.layers.2.encoder_attn.out_proj"],
    ),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        pixels,
        ["vit.layers.7.attention.v_proj"],
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": (
        "AutoModelForImageTextToText",
        question_on_an_image,
        [
            "model.vision_model.encoder.layers.5.mlp.fc2",
            "model.connector.modality_projection.proj",
            "model.text_model.layers.20.self_attn.o_proj",
        ],
    ),
}


def recorded(name, dtype, dump, faulty=()):
    kind, inputs_for, _ = MODELS[name]
    folder = cached(name)
    model = getattr(transformers, kind).from_pretrained(folder, dtype=dtype)
    inputs = {
        key: one.to(dtype) if one.is_floating_point() else one
        for key, one in inputs_for(folder).items()
    }
    for path in faulty:
        model.get_submodule(path).register_forward_hook(lambda _, __, y: y * 1.02)
    with torch.no_grad(), lockstep.record(model, dump):
        model.generate(**inputs, max_new_tokens=4) if model.can_generate() else model(**inputs)
    return dump


@pytest.mark.parametrize("name", MODELS)
def test_it_passes_in_bf16(name, tmp_path):
    verdict = passes("check", recorded(name, torch.bfloat16, tmp_path))
    assert verdict["coverage"]["reaches_logits"] and verdict["coverage"]["judged"] > 80
    assert verdict["coverage"]["unjudged"] == []


@pytest.mark.parametrize("name", MODELS)
def test_in_f32_just_the_faulty_modules_fail(name, tmp_path):
    faulty = MODELS[name][2]
    verdict = lockstep.check(recorded(name, torch.float32, tmp_path, faulty))
    # Whisper makes a request of its own to find the language.
    assert [*dict.fromkeys(one["module"] for one in verdict["findings"])] == faulty


def test_the_onnx_export_of_an_encoder(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    folder = cached("sentence-transformers/all-MiniLM-L6-v2")
    exported = onnx.load(cached("Xenova/all-MiniLM-L6-v2") / "onnx" / "model.onnx")
    feeds = {name: one.numpy() for name, one in padded_sentences(folder).items()}

    def dump(name):
        session = runtime.InferenceSession(exported.SerializeToString())
        with lockstep.record(session, tmp_path / name, source=folder):
            session.run(None, feeds)
        return tmp_path / name

    assert passes("check", dump("right"))["coverage"]["judged"] > 30
    (gain,) = (
        one
        for one in exported.graph.initializer
        if one.name == "encoder.layer.3.output.LayerNorm.weight"
    )
    gain.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(gain) * 1.02, gain.name))
    assert first("check", dump("wrong"))["module"] == "encoder.layer.3.output.LayerNorm"
