import json
import re
import shutil

import pytest

from tests.support.program import ids, output, refusal, run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--prompt", ""), "the prompt is empty"),
        (("--tokens", ""), "the input is empty"),
        (("--tokens", "1,512"), "token id 512 at index 1 is outside the vocabulary"),
        (("--tokens", "1,-2"), "token id '-2'"),
        (("--tokens", "1", "--prompt", "a"), "only one of"),
        (("--tokens-file", "absent.txt"), "No such file"),
        (("-n", "-1"), "-n '-1'"),
        (("--steps", "4,0"), "at least one row"),
        (("--threads", "0"), "--threads"),
        (("--backend", "tpu"), "backend 'tpu'"),
        (("--backend", "reference"), "optimised backend"),
        (("--isa", "neon"), "'neon' is not available"),
        (("--precision", "tf32"), "cannot compute in tf32"),
        (("--layers", "4"), "the last is 3"),
        (("--layers", "2-1"), "backwards"),
        (("--sites", "logit"), "did you mean 'logits'"),
        (("--inject", "nonsense"), "fault 'nonsense'"),
        (("--inject", "attn-scale@4"), "last layer is 3"),
        (("--inject", "attn-scale@0:q_proj"), "only at attn_scores, attn_context"),
        (("--inject", "gqa-mapping=2"), "takes no value"),
        (("--nonsense",), "--nonsense"),
    ],
)
def test_bad_usage_replaces_an_old_pass_with_an_error(gguf, tmp_path, arguments, message):
    report = tmp_path / "verdict.json"
    report.write_text('{"verdict": "pass"}')
    assert message in refusal("verify", gguf, *arguments, "--json", report)
    verdict = json.loads(report.read_text())
    assert verdict["verdict"] == "error" and message in verdict["error"]["message"]


def test_a_backend_that_was_named_is_never_replaced(gguf):
    result = run("verify", gguf, "--backend", "cuda")
    assert "cuda" in (result.stdout if result.returncode == 0 else result.stderr)
    assert result.returncode in (0, 2)


def test_an_option_is_not_taken_for_a_file_name(gguf, tmp_path):
    assert "needs a file name" in refusal("verify", "--json", "--tokens=1", cwd=tmp_path)
    assert "not a folder" in refusal("verify", "--out", gguf)
    assert not list(tmp_path.iterdir())


def test_commands_and_help():
    assert "name a command" in refusal()
    assert "command 'verfy'" in refusal("verfy")
    assert output("--version").startswith("lockstep ")
    listing, examples = output("--help").split("Examples:")
    assert re.search(r"^Gate CI:\n  gate .*\n  golden ", listing, re.M)
    assert "lockstep check dump" in examples
    commands = re.findall(r"^  ([a-z][a-z-]+) ", listing, re.M)
    assert {"verify", "gate", "make-model"} < set(commands)
    for command in commands:
        assert f"Example: lockstep {command} " in output(command, "--help")


def test_an_output_never_replaces_an_input(gguf, folder, actual, tmp_path):
    model = shutil.copy(gguf, tmp_path / "m.gguf")
    config = shutil.copytree(folder, tmp_path / "hf") / "config.json"
    before = [path.read_bytes() for path in (model, config, actual)]
    for arguments in (
        ("trace", model, "-o", model),
        ("verify", "--json", model),
        ("verify", config.parent, "--json", config),
        ("check", actual, "--json", actual),
        ("diff", "--json", actual, actual),
    ):
        assert "will not be overwritten" in run(*arguments).stderr
    assert [path.read_bytes() for path in (model, config, actual)] == before


def test_an_output_never_replaces_what_an_input_holds_or_names(actual, tmp_path):
    dump, ids_file, manifest = tmp_path / "dump", tmp_path / "ids.txt", tmp_path / "gate.toml"
    output("export", actual, "-o", dump)
    ids_file.write_text("1,2")
    manifest.write_text('mistake = 1\n[inputs]\nshort = { tokens_file = "ids.txt" }')
    for command, file in (
        (("check", dump), dump / "meta.json"),
        (("diff", dump, actual), dump / "step0" / "embed.npy"),
        (("gate", manifest), ids_file),
    ):
        before = file.read_bytes()
        assert "will not be overwritten" in refusal(*command, "--json", file)
        assert file.read_bytes() == before
    for _ in range(2):
        output("check", dump, "--json", dump / "verdict.json")


@pytest.mark.parametrize("form", ["{}", "{}\n", "\ufeff{}\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_input_files_as_editors_save_them(gguf, tmp_path, form, newline):
    file = tmp_path / "mon fichier é.txt"
    file.write_text(form.format("one\ntwo"), encoding="utf-8", newline=newline)
    assert ids("tokenize", gguf, "--prompt-file", file) == ids(
        "tokenize", gguf, "--prompt", "one\ntwo"
    )
    file.write_text(form.format("[1,\n 20]"), encoding="utf-8", newline=newline)
    assert ids("tokenize", gguf, "--tokens-file", file) == [1, 20]


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_text_in_another_encoding_is_named(gguf, tmp_path, encoding):
    (tmp_path / "p.txt").write_text("café au lait", encoding=encoding)
    assert "not UTF-8" in refusal("tokenize", gguf, "--prompt-file", tmp_path / "p.txt")


def test_generated_text_round_trips_without_control_bytes(gguf):
    assert output("generate", gguf, "--prompt", "né 日本\x1b[0m", "-n", 0) == "né 日本\\x1b[0m\n"
