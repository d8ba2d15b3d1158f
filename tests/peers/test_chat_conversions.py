"""What decides a reply beside the weights, as gguf's own converter code carries it over."""

import json

import pytest

gguf = pytest.importorskip("gguf")
pytest.importorskip("transformers")

from tests.support.gguf_files import rewrite  # noqa: E402
from tests.support.program import judge, make_model, output, refusal  # noqa: E402

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
ENDING = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = TOOLS + TURNS + ENDING
KEY = "tokenizer.chat_template"


def source(tmp_path, name="m", **files):
    folder = make_model(tmp_path / name, "--layers", 1)
    usual = {"tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE}}
    for file, content in (usual | files).items():
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def conversion(tmp_path, **settings):
    plain = make_model(tmp_path / "plain.gguf", "--layers", 1)
    return rewrite(plain, tmp_path / "m.gguf", {KEY: TEMPLATE} | settings)


def found(a, b):
    return [(one["name"], one["detail"]) for one in judge("diff-models", a, b)["findings"]]


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"chat_template.jinja": ENDING, "tokenizer_config.json": {"eos_token": "</s>"}},
        {
            "chat_template.json": {"chat_template": ENDING},
            "tokenizer_config.json": {"legacy": True},
        },
        {"tokenizer_config.json": {"chat_template": ENDING}},
    ],
    ids=lambda files: next(iter(files), "usual"),
)
def test_it_reads_the_template_that_a_converter_does(tmp_path, files):
    folder = source(tmp_path, **files)
    template = gguf.SpecialVocab(folder).chat_template
    assert found(folder, conversion(tmp_path, **{KEY: template})) == []


def test_another_template_that_gives_the_same_text_agrees(tmp_path):
    reworded = "{# the same #}" + TEMPLATE.replace("{{ eos_token }}", "</s>")
    assert found(source(tmp_path), conversion(tmp_path, **{KEY: reworded})) == []


@pytest.mark.parametrize(
    ("template", "detail"),
    [
        (TURNS + ENDING, "with tools"),
        (TOOLS + TURNS + "<assistant>", "with a finished chat"),
        (TEMPLATE.replace("m.content", "m.content | trim"), "with several turns"),
        (TEMPLATE.replace("messages", "messages if m.role != 'system'"), "with a system prompt"),
        ("{% if %}", "B fails"),
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        (None, "A has one"),
    ],
)
def test_a_template_that_gives_other_text_differs(tmp_path, template, detail):
    [(name, said)] = found(source(tmp_path), conversion(tmp_path, **{KEY: template}))
    assert name == "chat template"
    assert detail in said


def test_only_a_bare_infinity_is_a_number(tmp_path):
    template = '"Infinity" \\' + TEMPLATE
    config = {"model_max_length": float("inf"), "eos_token": "</s>", "chat_template": template}
    folder = source(tmp_path, **{"tokenizer_config.json": config})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"limit": [0, float("inf")]}))
    assert found(folder, conversion(tmp_path, **{KEY: template})) == []


def test_named_templates_are_compared_too(tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": ENDING}]
    folder = source(tmp_path, **{"tokenizer_config.json": {"chat_template": named}})
    names = [name for name, _ in found(folder, conversion(tmp_path))]
    assert "chat template 'rag'" in names


@pytest.mark.parametrize(
    ("stated", "settings", "detail"),
    [
        (2, {}, None),
        ([2, 7], {"eot_token_id": 7}, None),
        ([2, 7], {"eos_token_id": 7}, None),  # llama.cpp knows </s>
        ([2, 7], {}, "only A stops at [7]"),
        (2, {"eos_token_id": 9}, "only B stops at [9]"),
        (2, {"eot_token_id": 9}, "only B stops at [9]"),
    ],
)
def test_the_ids_that_stop(tmp_path, stated, settings, detail):
    config = {"tokenizer_config.json": {}, "generation_config.json": {"eos_token_id": stated}}
    keys = {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | {KEY: None}
    expected = [("ids that stop a reply", detail)] if detail else []
    assert found(source(tmp_path, **config), conversion(tmp_path, **keys)) == expected


def test_two_folders(tmp_path):
    a = source(tmp_path, "a", **{"generation_config.json": {"eos_token_id": [2, 7]}})
    b = source(tmp_path, "b", **{"chat_template.jinja": TURNS})
    assert [name for name, _ in found(a, b)] == ["ids that stop a reply", "chat template"]


def test_what_cannot_be_compared_is_a_gap(tmp_path, monkeypatch):
    folder, reworded = source(tmp_path), conversion(tmp_path, **{KEY: "{# #}" + TEMPLATE})
    monkeypatch.setenv("LOCKSTEP_PYTHON", "/no/python")
    assert "chat template was not compared" in refusal("diff-models", folder, reworded)
    assert judge("diff-models", folder, conversion(tmp_path))["coverage"]["trusted"] == []

    unknown = conversion(tmp_path, **{"tokenizer.ggml.model": "t5"})
    assert "vocabulary was not compared" in refusal("diff-models", folder, unknown)
    assert "(on trust: the vocabulary" in output("diff-models", folder, unknown, "--allow-partial")
