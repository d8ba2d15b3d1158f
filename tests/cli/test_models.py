import random
import shutil

import pytest

from tests.support import traces
from tests.support.families import configure
from tests.support.program import ids, make_model, record, refusal, run


def configured(folder, tmp_path, **settings):
    return configure(shutil.copytree(folder, tmp_path / "model"), **settings)


def identity(model, tmp_path):
    root = traces.attributes(record(model, tmp_path / "t.h5", "--tokens", 1))
    return root["architecture_id"], root["weights_id"]


@pytest.mark.parametrize("weights", ["f32", "f16", "bf16"])
def test_every_form_of_one_model_is_the_same_model(tmp_path, weights):
    forms = [
        make_model(tmp_path / "m.gguf", "--type", weights),
        make_model(tmp_path / "whole", "--type", weights),
        make_model(tmp_path / "sharded", "--type", weights, "--shards", 3),
    ]
    assert len(list(forms[2].glob("*.safetensors"))) == 3
    assert len({identity(model, tmp_path) for model in forms}) == 1
    job = ("--prompt", "the rain in Spain é", "-n", 8, "--ids")
    assert len({tuple(ids("generate", model, *job)) for model in forms}) == 1


def test_a_seed_gives_the_same_bytes(gguf, tmp_path):
    assert make_model(tmp_path / "m.gguf", "--threads", 3).read_bytes() == gguf.read_bytes()
    assert make_model(tmp_path / "m.gguf", "--seed", 1).read_bytes() != gguf.read_bytes()


def test_make_model_refuses_what_it_cannot_write(folder, tmp_path):
    assert "cannot hold q4_0" in refusal("make-model", tmp_path / "hf", "--type", "Q4_0")
    assert "exists already" in refusal("make-model", folder)
    assert "evenly" in refusal("make-model", tmp_path / "m.gguf", "--kv-heads", 3)
    assert not list(tmp_path.iterdir())


def test_reads_the_rope_base_as_transformers_5_writes_it(folder, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500}
    model = configured(folder, tmp_path, rope_theta=None, rope_parameters=rope)
    assert identity(model, tmp_path) == identity(
        make_model(tmp_path / "m.gguf", "--rope-theta", 500), tmp_path
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "relu2"}, "'relu2'"),
        ({"attention_bias": True}, "bias"),
        ({"num_hidden_layers": 3}, "model.layers.3."),
        ({"num_hidden_layers": 5}, "model.layers.4."),
        ({"intermediate_size": 350}, "[352, 128] where the configuration needs [350, 128]"),
        ({"num_attention_heads": 0}, "number of heads is 0"),
        ({"hidden_size": "128"}, "'hidden_size' must be a whole number"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_folder_is_refused_by_name(folder, tmp_path, settings, message):
    assert message in refusal("verify", configured(folder, tmp_path, **settings))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"llama", b"mamba", "state-space models"),
        (b"llama", b"bloom", "'bloom'"),
        (b"llama.rope.freq_base", b"llama.ssm.state_size", "llama.ssm.state_size"),
        (b"blk.3.ffn_up.weight", b"blk.3.ffn_xp.weight", "'blk.3.ffn_up.weight' is missing"),
        (b"GGUF\x03", b"GGUF\x01", "version 1"),
    ],
)
def test_a_gguf_file_is_refused_by_name(gguf, tmp_path, old, new, message):
    (tmp_path / "m.gguf").write_bytes(gguf.read_bytes().replace(old, new))
    assert message in refusal("verify", tmp_path / "m.gguf")


@pytest.mark.parametrize("kept", [6, 100, 5000, 100_000, -1])
def test_a_truncated_model_is_named(gguf, folder, tmp_path, kept):
    (tmp_path / "m.gguf").write_bytes(gguf.read_bytes()[:kept])
    assert "truncated" in refusal("verify", tmp_path / "m.gguf")
    weights = configured(folder, tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    assert "truncated" in refusal("verify", weights.parent)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("<!DOCTYPE html>", "web page"),
        ("\ufeff\n\n\r\n<HTML lang=en>", "web page"),
        ("hello", "not a GGUF"),
    ],
)
def test_a_failed_download_is_named(tmp_path, content, message):
    (tmp_path / "m.gguf").write_text(content, encoding="utf-8")
    assert message in refusal("verify", tmp_path / "m.gguf")


@pytest.mark.parametrize("option", ["--tokens", "--steps"])
def test_an_empty_cell_in_a_list_is_named(gguf, option):
    assert "missing before comma 2" in refusal("verify", gguf, option, "1,,2")
    assert run("verify", gguf, option, "1,2,").returncode == 0


def test_missing_parts_are_named(tmp_path):
    assert "no such file or folder" in refusal("verify", tmp_path / "absent.gguf")
    assert "config.json: no such file" in refusal("verify", tmp_path)
    model = make_model(tmp_path / "sharded", "--shards", 2)
    (model / "tokenizer.json").unlink()
    assert "tokenizer.json: no such file" in refusal("verify", model, "--prompt", "a")
    assert len(ids("generate", model, "--tokens", 1, "-n", 1, "--ids")) == 2
    (model / "model-00002-of-00002.safetensors").unlink()
    assert "00002-of-00002.safetensors: no such file" in refusal("verify", model)
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x.safetensors"}}')
    assert "outside the model's folder" in refusal("verify", model)
    (model / "model.safetensors.index.json").rename(model / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal("verify", model)


def test_a_damaged_header_never_crashes(tmp_path):
    model = make_model(
        tmp_path / "m.gguf", "--layers", 1, "--hidden", 16, "--heads", 2, "--vocab", 8
    )
    whole, seeded = model.read_bytes(), random.Random(1)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[seeded.randrange(1400)] = seeded.choice([0, 1, 0x7F, 0xFF])
        model.write_bytes(damaged)
        assert run("generate", model, "--tokens", 1, "-n", 1, "--ids").returncode in (0, 2)
