import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.program import judge, output, refusal, run

ROOT = Path(__file__).parents[2]
FORMATS = ("--json", "--junit", "--markdown", "--html")
MANIFEST = """
models = { tiny = { layers = 1 }, absent = "absent.gguf" }
inputs = { "a|b<c>" = { tokens = [1, 2, 3] } }
engines = { fails = "false" }
[[cases]]
models = ["tiny", "absent"]
inputs = "a|b<c>"
backends = ["avx", "fails"]
precisions = ["f32", "bf16"]
caches = "f32"
max_kl = 1e-9
allow = "skipped"
"""


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate.toml").write_text(MANIFEST)
    return "gate", tmp_path / "gate.toml"


@pytest.fixture(
    params=[
        "verify",
        "verify absent.gguf",
        "verify --inject rope-theta --inject activation-kind@1",
        "verify --inject attn-scale=1e39 --sites layer_out --layers 0",  # gives NaN
        "verify --inject bos-missing",
        "invariants --tokens 1,2,3,4 --inject mask-offset@1",
        "bisect --inject attn-scale@1 --tokens 1,2,3",
        "sweep --inject attn-scale@0 --max-tokens 3",
        "gate",
    ]
)
def command(request, gate):
    return gate if request.param == "gate" else request.param.split()


def closed(schema):
    """The schema, refusing any field that it does not list."""
    if not isinstance(schema, dict):
        return schema
    is_object = "properties" in schema and "type" in schema
    return {key: closed(value) for key, value in schema.items()} | (
        {"additionalProperties": False} if is_object else {}
    )


def test_the_schema_describes_every_field(command):
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate(
        judge(*command), closed(json.loads((ROOT / "docs/verdict.schema.json").read_text()))
    )


def test_report_gives_the_same_from_the_json(command, tmp_path):
    def everything(name, *arguments):
        files = [tmp_path / f"{name}{flag}" for flag in FORMATS[:3]]
        result = run(
            *arguments, *(word for pair in zip(FORMATS, files, strict=False) for word in pair)
        )
        return [result.returncode, *(file.read_text() for file in files)]

    direct = everything("direct", *command)
    again = everything("again", "report", tmp_path / "direct--json")
    assert json.loads(again.pop(1)) == json.loads(direct.pop(1))
    assert again == direct


def test_report_merges_plain_verdicts(tmp_path):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    run("verify", "--json", good)
    run("verify", "--inject", "head-tied", "--json", bad)
    assert judge("report", good, bad)["first"]["cause"] == "head-tied"
    assert "is an input" in refusal("report", good, "--json", good)
    for text in (bad.read_text()[:900], "{}", "", bad.read_text().replace('"diverged"', '"pass"')):
        good.write_text(text)
        assert "good.json" in refusal("report", good)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda verdict: verdict["sites"].append(verdict["sites"][-1]), "'logits' is repeated"),
        (lambda verdict: verdict["sites"].reverse(), "out of order"),
        (lambda verdict: verdict["findings"][0].update(expected="many"), "no number"),
    ],
)
def test_report_names_the_damage_to_a_verdict(tmp_path, damage, message):
    verdict = judge("verify", "--inject", "head-tied")
    damage(verdict)
    (tmp_path / "v.json").write_text(json.dumps(verdict))
    assert message in refusal("report", tmp_path / "v.json")


def test_junit_has_a_test_for_each_case(gate):
    suite = ElementTree.fromstring(run(*gate, "--junit", "-").stdout)[0]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == list("8124")
    assert [child.tag for case in suite[:4] for child in case] == ["failure", "error", "error"]
    assert suite[1].get("name") == "tiny/a|b<c>/avx/bf16/f32"
    assert "max_kl is 1e-09" in suite[1][0].text


def test_token_text_stays_text(awkward):
    command, shown = awkward
    assert f'"{shown}"' in run(*command).stdout
    assert (
        f'"{shown}"' in ElementTree.fromstring(run(*command, "--junit", "-").stdout)[0][0][0].text
    )
    assert judge(*command)["first"]["token_text"][:9] in ("</script>", "\ufffd")


def plain_text(markdown):
    parser = (
        pytest.importorskip("markdown_it")
        .MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
    )
    lines = [token.children for token in parser.parse(markdown) if token.type == "inline"]
    assert {part.type for line in lines for part in line} <= {
        "text",
        "text_special",
        "strong_open",
        "strong_close",
    }
    return ["".join(part.content for part in line) for line in lines]


def test_token_text_stays_text_in_markdown(awkward):
    command, shown = awkward
    lines = plain_text(run(*command, "--markdown", "-").stdout)
    assert lines[0].startswith("DIVERGED at layer 1, attn_scores")
    assert any(line.endswith(f'"{shown}"') for line in lines)


def test_a_name_stays_in_its_markdown_cell(gate):
    assert "tiny/a|b<c>/avx/f32/f32" in plain_text(run(*gate, "--markdown", "-").stdout)


@pytest.mark.parametrize(
    ("flag", "word"),
    [("--junit", "<error"), ("--markdown", "NOT JUDGED"), ("--html", "NOT JUDGED")],
)
def test_an_old_pass_does_not_linger(tmp_path, flag, word):
    report = tmp_path / "report"
    output("verify", "--tokens", 1, flag, report)
    assert word not in report.read_text()
    refusal("verify", flag, report, "--mistyped")
    assert word in report.read_text()
    assert "cannot both go to" in refusal("verify", flag, report, "--json", report)
