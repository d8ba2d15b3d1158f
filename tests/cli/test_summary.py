"""The verdict as it is printed by default, the help, and errors of usage."""

import re
import shlex

import pytest

from tests.support.program import judge, output, record, refusal, run

COMMANDS = re.findall(r"^  ([a-z][a-z-]+)  ", output("--help").partition("Examples:")[0], re.M)
MANY_FAULTS = [
    "gqa-mapping@2",
    "norm-eps=0.1@0",
    "rope-theta@1",
    "embed-scale",
    "activation-kind",
    "attn-scale@3",
    "tail-skipped",
    "head-tied",
]


def line_of(text, label):
    (line,) = re.findall(rf"^  {label} +(.*)", text, re.M)
    return line


def test_a_fault_has_one_error_its_effect_and_a_next_command():
    job = "verify", "--inject", "gqa-mapping@2"
    text, drift = run(*job).stdout, judge(*job)["drift"]["logits"]
    labels = [line.split()[0] for line in text.splitlines()]
    assert labels == ["DIVERGED", "cause", "advice", "token", "error", "shows", "effect", "next"]
    changed = round(40 * (1 - drift["top1_agreement"]))
    assert line_of(text, "effect") == f"the top token changes in {changed} of 40 rows"
    whole = run(*job, "--verbose").stdout
    assert set(text.splitlines()[:-1]) < set(whole.splitlines())
    assert "evidence" in whole and "What was judged" in whole


@pytest.mark.parametrize("command", ["verify", "bisect", "invariants", "sweep --max-tokens 9"])
def test_any_number_of_faults_fits_in_24_lines(command, gguf):
    planted = [word for fault in MANY_FAULTS for word in ("--inject", fault)]
    result = run(*command.split(), gguf, *planted)
    assert result.returncode == 1, result.stderr
    assert len(result.stdout.splitlines()) <= 24
    assert line_of(result.stdout, "next").startswith("lockstep ")


@pytest.mark.parametrize("command", ["verify --layers 0", "invariants", "sweep --max-tokens 3"])
def test_a_pass_is_a_line_or_two(command, gguf):
    assert len(output(*command.split(), gguf).splitlines()) <= 2


@pytest.mark.parametrize("sites", ["all", "layer_out,logits", "logits"])
def test_check_finds_the_effect_that_verify_does(gguf, tmp_path, sites):
    job = "--inject", "rope-pairing@1", "--sites", sites
    due = judge("verify", gguf, *job, "--out", tmp_path)["drift"]["logits"]
    assert judge("check", tmp_path / "candidate.h5")["drift"]["logits"] == pytest.approx(
        due, rel=1e-4
    )


def test_without_logits_or_a_fault_there_is_no_effect(gguf, tmp_path):
    wrong = record(gguf, tmp_path / "wrong.h5", "--inject", "rope-pairing", "--sites", "layer_out")
    for trace in (wrong, record(gguf, tmp_path / "right.h5")):
        assert judge("check", trace)["drift"]["logits"] is None


def test_the_next_command_runs_as_it_is_printed(gguf, tmp_path):
    trace = record(gguf, tmp_path / "it's $HOME.h5", "--inject", "rope-pairing@1")
    jobs = {
        "repro": ["check", trace, "--precision", "f32", "--rows", 8, "--json", "v.json"],
        "bisect": [
            "verify",
            gguf,
            "--inject",
            "rope-pairing@1",
            "--prompt=-it's `x`",
            "--out",
            "o",
        ],
        "check": ["check", trace, "--sites", "layer_out"],
    }
    for due, job in jobs.items():
        _, *words = shlex.split(line_of(run(*job, cwd=tmp_path).stdout, "next"))
        assert words[0] == due
        result = run(*words, cwd=tmp_path)
        assert re.match("(Wrote case:|DIVERGED at) layer 1", result.stdout), result.stderr


def test_the_next_command_repeats_no_secret(gguf, tmp_path):
    trace = record(gguf, tmp_path / "run.h5", "--inject", "rope-pairing@1")
    output("export", trace, "-o", tmp_path / "dump")
    engine = f'KEY=hunter2; cp -R {tmp_path}/dump/* "$LOCKSTEP_DUMP"'
    assert judge("verify", gguf, "--run", engine)["next"] == f"lockstep bisect {gguf} --run COMMAND"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_starts_with_an_example_and_the_usual_options(command):
    text = output(command, "--help")
    assert f"Example: lockstep {command} " in text.partition("Usual options:")[0]
    usual = text.partition("Usual options:")[2].partition("Other options:")[0]
    assert 2 <= len(re.findall(r"^  -", usual, re.M)) <= 9


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("chek", "did you mean 'check'?"),
        ("verify --precison=f16", "did you mean --precision?"),
        ("verify --inject rope-pairng", "did you mean 'rope-pairing'?"),
        ("check", "for example: lockstep check dump --model"),
        ("verify --url http://127.0.0.1:1", "as in: lockstep verify model.gguf --url"),
    ],
)
def test_an_error_says_what_to_type(words, remedy):
    assert remedy in refusal(*words.split())
