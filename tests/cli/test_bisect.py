import subprocess

import pytest

from tests.support import tiny_engine
from tests.support.program import PROGRAM, judge, listed, make_model, output, place, run


def test_a_failure_that_depends_on_position_shrinks_until_no_token_can_go(tmp_path):
    sizes = ("--layers", 1, "--hidden", 32, "--heads", 2, "--ffn", 32)
    model = make_model(tmp_path / "m.gguf", *sizes, "--family", "mistral", "--window", 70)
    job = ("--tokens", listed(range(3, 203)), "--inject", "window-ignored")
    verdict = judge("bisect", model, *job)
    smallest = verdict["bisect"]
    assert (smallest["original_rows"], len(smallest["tokens"]), smallest["steps"]) == (
        200,
        71,
        [71],
    )
    assert (verdict["first"]["position"], verdict["first"]["cause"]) == (70, "window-ignored")
    for index in range(0, 71, 10):
        fewer = listed(smallest["tokens"][:index] + smallest["tokens"][index + 1 :])
        assert "changes nothing" in run("verify", model, "--tokens", fewer, *job[2:]).stderr


def test_steps_that_matter_are_kept(gguf):
    job = ("--tokens", listed(range(200)), "--steps", "150,30,1", "--inject", "mask-offset@1")
    assert judge("bisect", gguf, *job)["bisect"]["steps"] == [1, 1]


@pytest.mark.parametrize(
    "fault",
    [
        "embed-scale",
        "norm-gain-offset",
        "tail-skipped@1:ffn_down",
        "rope-theta",
        "cache-stride@2",
        "cache-stale",
        "residual-normed@0",
        "gate-up-swapped@3",
        "head-tied",
    ],
)
def test_the_references_op_mends_the_logits(gguf, fault):
    blame = judge("bisect", gguf, "--inject", fault)["bisect"]["blame"]
    assert blame["showed"] and blame["recovers"]
    assert blame["drift_after"] < 1e-5 < 1e-2 < blame["drift_before"]


def test_blame_is_not_proved_while_another_fault_remains(gguf):
    faults = ("--inject", "rope-pairing@0", "--inject", "gate-up-swapped@2")
    blame = judge("bisect", gguf, *faults)["bisect"]["blame"]
    assert (blame["replaced"], blame["recovers"]) == (["layers/0/q_rope", "layers/0/k_rope"], False)
    assert (
        "does not show in the logits"
        in run("bisect", gguf, "--inject", "rope-position-offset").stdout
    )


def test_a_pass_is_not_shrunk(gguf):
    assert output("bisect", gguf).startswith("PASS")


def test_a_users_engine_shrinks_to_the_tokens_that_matter(folder, tmp_path):
    wrong = "(size_t)(token == 300 && position > 1 ? 44 : token) * hidden"
    engine = tiny_engine.build(
        tmp_path / "engine", tiny_engine.SOURCE.replace("(size_t)token * hidden", wrong)
    )
    verdict = judge("bisect", folder, "--tokens", listed(range(285, 310)), "--run", engine)
    assert place(verdict["first"]) == (None, "embed")
    assert (verdict["bisect"]["tokens"][2:], verdict["bisect"]["blame"]) == ([300], None)


def test_git_bisect_finds_the_commit(folder, tmp_path):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return subprocess.run(
            ["git", *identity, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    git("init")
    for number in range(12):
        source = tiny_engine.BROKEN if number >= 9 else tiny_engine.SOURCE
        does_not_compile = "#error" if number in (5, 6) else ""
        (tmp_path / "engine.c").write_text(f"{source}/* {number} */\n{does_not_compile}\n")
        git("add", "engine.c")
        git("commit", "-m", f"change {number}")
    git("bisect", "start", "HEAD", "HEAD~11")
    engine = f"cc -I '{tiny_engine.HEADERS}' engine.c -lm -o engine && ./engine"
    git("bisect", "run", PROGRAM, "bisect", "--git", folder, "--tokens", "1,2,3", "--run", engine)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "change 9\n"
    assert "git bisect skip" in git("bisect", "log")


def test_git_mode_works_for_any_judgement(gguf):
    statuses = [
        run(*job, "--git").returncode
        for job in (("verify", gguf), ("verify", "--inject", "head-tied"), ("gate", "absent.toml"))
    ]
    assert statuses == [0, 1, 125]
