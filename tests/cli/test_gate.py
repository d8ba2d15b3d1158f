import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import tiny_engine, traces
from tests.support.program import PROGRAM, judge, output, place, refusal, run

ROOT = Path(__file__).parents[2]
HEAD = """
[models]
tiny = { layers = 2, format = "hf" }
[inputs]
ids = { tokens = [1, 5, 9, 200, 31, 7], generate = 2, steps = [4, 2, 1] }
[engines]
mine = "./engine"
"""
BLOCK = {"models": "tiny", "inputs": "ids", "backends": "avx", "precisions": "f32", "caches": "f32"}


@pytest.fixture
def manifest(tmp_path):
    def write(head=HEAD, extra="", **settings):
        lines = [
            f"{key} = {json.dumps(value)}"
            for key, value in (BLOCK | settings).items()
            if value is not None
        ]
        (tmp_path / "gate.toml").write_text("\n".join([head, "[[cases]]", *lines, extra]))
        return tmp_path / "gate.toml"

    return write


def results(verdict):
    return {
        case["name"]: "skipped" if case["skipped"] else case["result"]["verdict"]
        for case in verdict["gate"]["cases"]
    }


def test_the_matrix(manifest):
    exclude = 'exclude = [{ precision = "bf16", cache = "q8_0" }]'
    verdict = judge(
        "gate", manifest(precisions=["f32", "bf16"], caches=["f32", "q8_0"], extra=exclude)
    )
    assert verdict["verdict"] == "pass"
    assert results(verdict) == {
        f"tiny/ids/avx/{n}": "pass" for n in ("f32/f32", "f32/q8_0", "bf16/f32")
    }


def test_the_projects_own_goldens_are_small():
    assert sum(file.stat().st_size for file in (ROOT / "goldens").iterdir()) < 2_000_000


@pytest.mark.parametrize("settings", [{}, {"golden": "g.h5"}, {"golden": "g.h5", "replay": False}])
def test_a_users_engine_turns_the_gate_red(manifest, tmp_path, settings):
    gate = manifest(backends=["avx", "mine"], **settings)
    tiny_engine.build(tmp_path / "engine")
    assert judge("gate", gate, "--update")["verdict"] == "pass"
    tiny_engine.build(tmp_path / "engine", tiny_engine.BROKEN)
    verdict = judge("gate", gate)
    assert list(results(verdict).values()) == ["pass", "diverged"]
    assert place(verdict["first"]) == (0, "attn_context")
    assert verdict["first"]["cause"] == ("gqa-mapping" if settings.get("replay", True) else None)


def test_an_engine_cannot_pass_by_declaring_itself_coarser(manifest):
    trace = '"$LOCKSTEP_PROGRAM" trace "$LOCKSTEP_MODEL" --tokens-file "$LOCKSTEP_TOKENS_FILE"'
    trace += " --steps $LOCKSTEP_STEPS"
    export = '-o t.h5 && "$LOCKSTEP_PROGRAM" export t.h5 -o "$LOCKSTEP_DUMP"'
    engines = f"""honest = '{trace} --precision $LOCKSTEP_PRECISION --kv $LOCKSTEP_KV {export}'
                  coarse = '{trace} --precision bf16 {export}'"""
    gate = manifest(HEAD + engines, backends=["honest", "coarse"], precisions="f16", caches="q8_0")
    assert list(results(judge("gate", gate)).values()) == ["pass", "diverged"]


def test_a_missing_site_fails_unless_it_is_allowed(manifest, tmp_path):
    tiny_engine.build(
        tmp_path / "engine", tiny_engine.SOURCE.replace('keep(layer, "ffn_up", up, ffn);', "")
    )
    assert "did not record ffn_up in layers 0-1" in refusal("gate", manifest(backends="mine"))
    assert "lacks the site" in refusal("gate", manifest(backends="mine", golden="g.h5"), "--update")
    output("gate", manifest(backends="mine", golden="g.h5", allow="missing-sites"))
    output("gate", manifest(backends="mine", sites=["layer_out", "logits"]))


@pytest.mark.parametrize("settings", [{}, {"golden": "g.h5"}, {"golden": "g.h5", "replay": False}])
def test_nothing_excuses_an_engine_that_stops_early(manifest, tmp_path, settings):
    tiny_engine.build(
        tmp_path / "engine", tiny_engine.SOURCE.replace("; id; id", "; position < 5; id")
    )
    gate = manifest(backends="mine", allow=["missing-sites", "stale-golden", "skipped"], **settings)
    assert "8 tokens" in refusal("gate", gate, "--update")


@pytest.mark.parametrize(
    ("old", "new", "reason", "moved"),
    [
        ("layers = 2", "layers = 2, seed = 1", "weights have changed", "the weights changed"),
        ("layers = 2", "layers = 2, norm_eps = 1e-6", "settings have changed", "norm_eps"),
        ("9, 200", "9, 201", "id 200 at position 3 is now 201", "id 200 at position 3 is now 201"),
        ("generate = 2", "generate = 3", "it has 8 tokens", "8 tokens became 9"),
        (
            '"g.h5"',
            '{ file = "g.h5", sites = "logits" }',
            "what it keeps of embed",
            "37 sites became 1",
        ),
    ],
)
def test_only_update_rewrites_a_stale_golden(manifest, tmp_path, old, new, reason, moved):
    gate, golden = manifest(golden="g.h5"), tmp_path / "g.h5"
    assert "no such file" in refusal("gate", gate) and not golden.exists()
    assert judge("gate", gate, "--update")["gate"]["updates"] == ["g.h5: new"]
    assert judge("gate", gate, "--update")["gate"]["updates"] == ["g.h5: unchanged"]
    before, text = golden.read_bytes(), gate.read_text().replace(old, new)
    gate.write_text(text)
    assert reason in refusal("gate", gate)
    gate.write_text(text + 'allow = "stale-golden"')
    assert reason in output("gate", gate)
    assert golden.read_bytes() == before
    gate.write_text(text)
    assert moved in output("gate", gate, "--update")
    output("gate", gate)


def test_a_golden_notices_what_replay_cannot(manifest, tmp_path):
    gate = manifest(golden="g.h5")
    output("gate", gate, "--update")
    with traces.editing(tmp_path / "g.h5") as (arrays, _):
        arrays["layers/1/ffn_act"] *= 1.01
    verdict = judge("gate", gate)
    assert (place(verdict["first"]), verdict["method"]) == ((1, "ffn_act"), "golden")
    assert "values moved at 1 of 37 sites, from layer 1, ffn_act on" in output(
        "gate", gate, "--update"
    )


def test_update_overwrites_only_goldens(manifest, actual):
    before = actual.read_bytes()
    assert "is not a golden" in refusal("gate", manifest(golden=actual.name), "--update")
    assert actual.read_bytes() == before


def test_a_skipped_case_fails_unless_it_is_allowed(manifest):
    head = HEAD.replace("[inputs]", 'absent = "absent.gguf"\n[inputs]')
    assert "no model at" in refusal("gate", manifest(head, models=["tiny", "absent"]))
    verdict = judge("gate", manifest(head, models=["tiny", "absent"], allow=["skipped"]))
    assert (verdict["verdict"], list(results(verdict).values())) == ("pass", ["pass", "skipped"])
    assert "nothing was judged" in refusal("gate", manifest(head, models="absent", allow="skipped"))
    assert "exit status 127" in run("gate", manifest(backends="mine", allow="skipped")).stderr


@pytest.mark.parametrize(
    ("limit", "loose", "tight"),
    [("max_kl", 10, 1e-5), ("max_mean_kl", 10, 1e-5), ("min_top1", 0.1, 1)],
)
def test_limits_on_the_logits(manifest, limit, loose, tight):
    head = HEAD.replace("generate = 2", "generate = 40")
    output("gate", manifest(head, caches="q4_0", **{limit: loose}))
    found = judge("gate", manifest(head, caches="q4_0", **{limit: tight}))["first"]
    assert (found["site"], found["method"], found["limit"]) == ("logits", limit, tight)


def test_report_merges_shards_and_notices_a_missing_one(manifest, tmp_path):
    gate = manifest(precisions=["f32", "f16", "bf16"], caches=["f32", "f16"])
    shards = [tmp_path / f"{shard}.json" for shard in range(1, 5)]
    for shard, file in enumerate(shards, 1):
        output("gate", gate, "--shard", f"{shard}/4", "--json", file)
    merged = judge("report", *shards)
    assert len(merged["gate"]["cases"]) == 6
    assert (merged["verdict"], results(merged)) == ("pass", results(judge("gate", gate)))
    assert "shard 3/4: it is missing" in refusal("report", *shards[:2], shards[3])
    assert "is given twice" in refusal("report", *shards, shards[0])
    gate.write_text(gate.read_text() + "max_kl = 1")
    output("gate", gate, "--shard", "2/4", "--json", shards[1])
    assert "is missing for version" in refusal("report", *shards)
    run("gate", gate, "--shard", "9/4", "--json", shards[1])
    assert "no shard 9" in refusal("report", *shards)
    assert "count from 1" in refusal("gate", gate, "--shard", "0/4")
    assert "too many" in refusal("gate", gate, "--shard", "1/7")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precisions": None}, "must state their precisions"),
        ({"caches": None, "cache": "f32"}, "'cache' is not a known key"),
        ({"models": "other"}, "'other' is not in [models], which has tiny"),
        ({"backends": "reference"}, "holds other backends"),
        ({"precisions": "fp16"}, "'fp16' is not supported"),
        ({"precisions": ["f32", "f32"]}, "comes twice"),
        ({"allow": "everything"}, "missing-sites"),
        ({"min_top1": 99}, "from 0 to 1"),
        ({"max_kl": "small"}, "'max_kl' must be a number"),
        ({"replay": False}, "needs a golden"),
        ({"sites": "logit"}, "logits"),
        ({"extra": 'exclude = [{ cache = "f16" }]'}, "excludes no case"),
        ({"extra": "golden = "}, "line 15"),
        ({"head": HEAD.replace("layers = 2", f"seed = {2**60 + 1}")}, f"'{2**60 + 1}' is not a"),
        ({"head": "version = 2"}, "version 2 is not supported"),
        ({"head": HEAD.replace("layers", "layer")}, "--layer"),
        ({"head": HEAD.replace("generate", 'prompt = "a", generate')}, "needs one of prompt"),
    ],
)
def test_a_wrong_manifest_is_refused_by_name(manifest, settings, message):
    assert message in refusal("gate", manifest(**settings))


def test_a_manifest_as_windows_saves_it(manifest, tmp_path):
    gate = manifest(HEAD + '[inputs.text]\nprompt_file = "the prompt é.txt"', inputs="text")
    (tmp_path / "the prompt é.txt").write_bytes(b"\xef\xbb\xbfthe cat\r\n")
    clean = judge("gate", gate)
    gate.write_bytes(b"\xef\xbb\xbf" + gate.read_bytes().replace(b"\n", b"\r\n"))
    assert judge("gate", gate) == clean and clean["verdict"] == "pass"
    assert "will not be overwritten" in run("gate", "--json", gate).stderr
    output("gate", gate)


@pytest.mark.parametrize(("shards", "tests"), [("", 1), ("SHARDS 2", 3)])
def test_the_cmake_function(manifest, tmp_path, shards, tests):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(Mine NONE)
        enable_testing()
        include("{ROOT}/cmake/LockstepGate.cmake")
        lockstep_add_gate(numerics MANIFEST gate.toml {shards})""")
    found = os.environ | {"PATH": f"{Path(PROGRAM).parent}:{os.environ['PATH']}"}
    subprocess.run(["cmake", "-B", "out"], cwd=tmp_path, env=found, check=True)
    for limit, summary in ((10, f"0 tests failed out of {tests}"), (0, f"{tests} tests failed")):
        manifest(precisions=["f16", "bf16"], max_kl=limit)
        assert (
            summary
            in subprocess.run(
                ["ctest"], cwd=tmp_path / "out", capture_output=True, text=True
            ).stdout
        )
    assert "max_kl is 0" in (tmp_path / "out" / "numerics.html").read_text()
