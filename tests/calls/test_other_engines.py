"""mlx-vlm and llama.cpp, on trained weights. Only the first layers of SmolVLM run, to save time."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import llama_cpp
from tests.support.media import cached, picture, with_settings
from tests.support.program import first, judge, output, passes, run

torch = pytest.importorskip("torch")
pytest.importorskip("gguf")

import lockstep  # noqa: E402
from tests.support import gguf_files  # noqa: E402

MINILM, SMOLVLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore::lockstep.TakenOnTrust")


@pytest.fixture
def short_smolvlm(tmp_path):
    layers = {"num_hidden_layers": 2}
    return with_settings(
        cached(SMOLVLM), tmp_path / "model", vision_config=layers, text_config=layers
    )


def recorded_by_llama(dump, *options):
    subprocess.run([llama_cpp.CAPTURE, "--output", dump, *map(str, options)], check=True)
    return dump


def scaled(file, name, factor):
    values = gguf_files.tensors_of(file)[name]
    return gguf_files.rewrite(file, file.with_stem("wrong"), tensors={name: values * factor})


def record_mlx_vlm(source, home):
    import mlx.core as mx
    import mlx_vlm

    model, processor = mlx_vlm.load(str(cached(SMOLVLM)))
    del model.vision_model.encoder.layers[2:], model.language_model.layers[2:]
    model.set_dtype(mx.float32)
    processor.image_processor.do_image_splitting = False
    prompt = mlx_vlm.apply_chat_template(processor, model.config, "What is this?", num_images=1)
    # The config says 1e-6, and mlx-vlm leaves MLX's default.
    for name, epsilon, factor in (("right", 1e-6, 1), ("wrong", 1e-5, 1.02)):
        model.vision_model.post_layernorm.eps = epsilon
        model.connector.modality_projection.proj.weight *= factor
        with lockstep.record(model, home / name, source=source):
            mlx_vlm.generate(model, processor, prompt, [picture()], max_tokens=2)


@pytest.mark.skipif(not find_spec("mlx_vlm"), reason="needs mlx-vlm")
def test_mlx_vlm(short_smolvlm, tmp_path):
    # In a process of its own, because it replaces transformers' processors.
    paths = [str(short_smolvlm), str(tmp_path)]
    code = f"from tests.calls.test_other_engines import *; record_mlx_vlm(*map(Path, {paths}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", f"from pathlib import Path; {code}"], env=environment, check=True
    )
    assert lockstep.check(tmp_path / "right")["verdict"] == "pass"
    tower, connector = lockstep.check(tmp_path / "wrong")["findings"]
    assert (tower["module"], tower["cause"]) == ("model.vision_model.post_layernorm", "norm-eps")
    assert connector["module"] == "model.connector.modality_projection.proj"


@llama_cpp.on_each_build
def test_llama_cpps_embeddings(tmp_path):
    source = cached(MINILM)
    prompt = ("--prompt", "The house is wonderful, and so is the garden. " * 5)
    right = gguf_files.convert_bert(source, tmp_path / "right.gguf", "MEAN")
    dump = recorded_by_llama(tmp_path / "right", "--model", right, *prompt)
    assert first("check", dump, "--model", source)["cause"] == "activation-kind"
    as_it_runs = with_settings(source, tmp_path / "model", hidden_act="gelu_pytorch_tanh")
    assert passes("check", dump, "--model", as_it_runs)["sites"][-1]["site"] == "pooled_embedding"

    wrong = gguf_files.convert_bert(source, tmp_path / "wrong.gguf", "CLS")
    dump = recorded_by_llama(tmp_path / "wrong", "--model", wrong, *prompt)
    assert first("check", dump, "--model", as_it_runs)["site"] == "pooled_embedding"


def test_llama_cpps_projector(short_smolvlm, smollm2_quantised, tmp_path):
    library = llama_cpp.folder_of("llama-server")
    launcher = llama_cpp.write_launcher(tmp_path, "--library", library)
    right = gguf_files.convert_idefics3_tower(short_smolvlm, tmp_path / "right.gguf", 512)
    picture(512, 512).save(image := tmp_path / "image.png")

    def verdict(file):
        dump = tmp_path / file.stem
        options = ("--model", smollm2_quantised("f16"), "--mmproj", file, "--image", image)
        subprocess.run([launcher, "--output", dump, *options], check=True)
        return judge("check", dump, "--model", short_smolvlm)

    clean = verdict(right)
    assert clean["verdict"] == "pass" and clean["coverage"]["reaches_logits"]
    wrong = verdict(scaled(right, "mm.model.fc.weight", 1.02))
    assert wrong["first"]["module"] == "model.connector.modality_projection.proj"


def test_diff_models_of_an_encoder(tmp_path):
    source = cached(MINILM)
    file = gguf_files.convert_bert(source, tmp_path / "right.gguf", "MEAN")
    assert run("diff-models", source, file, "--allow-partial").returncode == 0
    tensors = gguf_files.tensors_of(file)
    for pair in (("attn_q", "attn_k"), ("attn_output_norm", "layer_output_norm")):
        names = [f"blk.2.{name}.weight" for name in pair]
        swapped = dict(zip(names, map(tensors.get, names[::-1]), strict=True))
        wrong = gguf_files.rewrite(file, tmp_path / "wrong.gguf", tensors=swapped)
        assert judge("diff-models", source, wrong)["first"]["name"] in names


def test_diff_models_of_a_projector(tmp_path):
    source = cached(SMOLVLM)
    file = gguf_files.convert_idefics3_tower(source, tmp_path / "right.gguf", 2048)
    assert output("diff-models", source, file).startswith("PASS: the models agree\n")
    assert judge("diff-models", source, file)["coverage"]["tensors"] == 198
    finding = judge("diff-models", source, scaled(file, "v.blk.3.ffn_up.weight", 1.02))["first"]
    assert (finding["name"], finding["reason"]) == ("v.blk.3.ffn_up.weight", "scaled")
    other = gguf_files.rewrite(
        file, tmp_path / "other.gguf", {"clip.vision.attention.head_count": 8}
    )
    assert judge("diff-models", source, other)["first"]["name"] == "attention.head_count"
