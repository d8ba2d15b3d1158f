"""A pass covers every row that was fed and all that was asked for, or says that it does not."""

import json
import shlex
import shutil
import subprocess

import pytest

from tests.support import tiny_engine
from tests.support.dumps import dump, engine
from tests.support.manifests import one_block
from tests.support.program import first, judge, make_model, output, passes, record, refusal

JOB = ("--tokens", "5,6,7,8,9,10,11,12", "--steps", "4,2,1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model") / "m", "--layers", 3)


@pytest.fixture(scope="module")
def whole(model):
    return record(model, model.with_name("whole.h5"), *JOB)


@pytest.fixture
def folder(whole, tmp_path):
    return dump(whole, tmp_path / "dump")


def remove(folder, *patterns):
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    assert found
    for path in found:
        if path.name != "tokens.npy":
            path.unlink()


def headline(*arguments):
    return output(*arguments).splitlines()[0]


GAPS = {
    "decode holds only tokens": (["step[23]/*"], "step 2 lacks", 6),
    "a step in the middle": (["step1/*"], "step 1 lacks", 6),
    "the prefill": (["step0/*"], "step 0 lacks", 4),
    "died in a layer": (["step3/layers.[12].*", "step3/[fl][io]*"], "step 3 lacks 'layers/1", 8),
    "died before the logits": (["step3/logits*"], "step 3 lacks 'logits'", 8),
    "logits alone, that stop": (["step*/[ef]*", "step*/la*", "step[23]/*"], "position 7", 6),
    "the embedding alone": (["step*/[fl]*"], "only 'embed'", 8),
}


@pytest.mark.parametrize("gap", GAPS)
def test_a_gap_is_no_pass_unless_it_is_allowed(model, whole, folder, gap):
    patterns, message, rows = GAPS[gap]
    remove(folder, *patterns)
    assert message in refusal("check", folder, "--model", model)
    assert judge("diff", folder, folder, "--exact")["verdict"] == "error"
    allowed = ("check", folder, "--model", model, "--allow-partial")
    assert passes(*allowed)["coverage"]["rows"] == rows
    assert (f"on {rows} of 8 tokens" if rows < 8 else "on 8 tokens") in headline(*allowed)


@pytest.mark.parametrize(
    ("patterns", "says"),
    [
        (["step[01]/[fl][io]*", "step[01]/layers.2.[fol]*"], "on 8 tokens ("),
        (["step*/[ef]*", "step*/la*", "step[012]/*"], "1 site agrees on 1 of 8 tokens"),
        (["step*/layers.[12].*", "step*/[fl][io]*"], "on 8 tokens, without the logits"),
        (["step[23]/*attn_scores*", "step[23]/*attn_probs*"], "on 8 tokens ("),
    ],
)
def test_any_one_set_of_sites_and_logits_where_they_are_computed(model, folder, patterns, says):
    remove(folder, *patterns)
    assert says in headline("check", folder, "--model", model)


@pytest.mark.parametrize(
    ("absent", "flags", "message"),
    [
        ("logits*", ("--sites", "layer_out,logits"), "absent: logits"),
        ("layers.1.layer_out*", ("--sites", "layer_out"), "absent: layer_out in layer 1"),
        ("*attn_probs*", ("--sites", "attn_probs,logits"), "absent: attn_probs"),
        ("layers.2.*", ("--layers", "1-2"), "layer 2 was asked for"),
    ],
)
def test_what_is_asked_for_by_name_must_be_there(model, folder, absent, flags, message):
    remove(folder, f"step*/{absent}")
    assert message in refusal("check", folder, "--model", model, *flags)
    assert judge("diff", folder, folder, "--exact", *flags)["verdict"] == "error"
    passes("check", folder, "--model", model, *flags, "--allow-partial")


def test_the_embedding_alone_may_be_asked_for(model, whole):
    passes("check", whole, "--sites", "embed")
    passes("check", whole, "--sites", "q_norm,logits")


def test_a_divergence_stands_whatever_is_missing(model, tmp_path):
    faulty = record(model, tmp_path / "faulty.h5", *JOB, "--inject", "gqa-mapping@1")
    remove(dump(faulty, tmp_path / "dump"), "step[23]/*")
    assert first("check", tmp_path / "dump", "--model", model)["layer"] == 1


def test_an_engine_whose_last_step_holds_only_tokens(model, tmp_path):
    last = '"$(ls -d "$LOCKSTEP_DUMP"/step* | sort -V | tail -1)"'
    command = f"{engine()} && find {last} -type f ! -name tokens.npy -delete"
    for judging in ("verify", "invariants"):
        assert judge(judging, model, *JOB, "--run", command)["verdict"] == "error"
    passes("verify", model, *JOB, "--run", command, "--allow-partial")
    for extra in ("", "allow = 'missing-sites'", "golden = 'g.h5'\nreplay = false"):
        assert judge("gate", one_block(tmp_path, model, run=command, extra=extra), "--update")[
            "error"
        ]
    passes("gate", one_block(tmp_path, model, run=command, extra="allow = 'partial'"))


def test_an_engine_that_ignores_the_steps(model, tmp_path):
    command = f"export LOCKSTEP_STEPS=100; {engine()}"
    verdict = judge("verify", model, *JOB, "--run", command)
    assert verdict["verdict"] == "pass"
    assert verdict["warnings"] == [
        "the engine ran steps of 8 where LOCKSTEP_STEPS asked for 4, 2, 1 x 2"
    ]
    for judging in (("invariants", model), ("sweep", model, "--max-tokens", 3)):
        assert "LOCKSTEP_STEPS" in judge(*judging, "--run", command)["error"]["message"]
    stated = judge(
        "gate", one_block(tmp_path, model, run=command, feed="tokens = [5, 6], steps = 1")
    )
    assert "LOCKSTEP_STEPS" in stated["error"]["message"]
    assert "LOCKSTEP_STEPS" in output("gate", one_block(tmp_path, model, run=command))


def test_the_example_engine_keeps_the_steps(model, tmp_path):
    program = shlex.quote(str(tiny_engine.build(tmp_path / "engine")))
    assert passes("verify", model, *JOB, "--run", program)["run"]["steps"] == [4, 2, 1, 1]
    passes("invariants", model, "--run", program)


def test_the_headline_names_what_was_taken_on_trust(model, folder):
    command = ("check", folder, "--model", model)
    assert headline(*command, "--precision", "f32").endswith("on 8 tokens")
    assert headline(*command).endswith("(inferred: f32)")
    declared = {"precision": "f32", "numerics": {"split_k": 8, "flush_to_zero": True}}
    (folder / "meta.json").write_text(json.dumps(declared))
    assert headline(*command).endswith("(declared: f32, flush_to_zero, split_k=8)")


def test_an_absurd_split_k_is_refused(model, tmp_path):
    faulty = record(model, tmp_path / "faulty.h5", *JOB, "--inject", "weight-transposed@1")
    folder = dump(faulty, tmp_path / "dump")
    (folder / "meta.json").write_text(json.dumps({"numerics": {"split_k": 10**15}}))
    assert "split_k" in refusal("check", folder, "--model", model)
    assert first("check", folder, "--model", model, "--precision", "f32")["layer"] == 1
    (folder / "meta.json").write_text('{"precision": "bf16", "numerics": {"split_k": 1024}}')
    assert first("check", folder, "--model", model)["layer"] == 1


@pytest.mark.parametrize("command", ["golden", "trace"])
def test_a_declared_cache_widens_no_limit_once_the_precision_is_stated(model, tmp_path, command):
    output(command, model, *JOB, "-o", tmp_path / "expected.h5")
    coarse = record(model, tmp_path / "coarse.h5", *JOB, "--kv", "q8_0")
    diff = ("diff", tmp_path / "expected.h5", coarse, "--no-replay")
    assert "declared: f32, kv=q8_0" in headline(*diff)
    strict = judge(*diff, "--precision", "f32")
    assert strict["verdict"] == "diverged"
    assert "agrees with --kv q8_0" in strict["warnings"][0]
    passes(*diff, "--precision", "f32", "--kv", "q8_0")


ENDING = "return lockstep_dump_close(&dump) != 0;"


@pytest.fixture
def run_engine(model, tmp_path):
    def run(ending):
        source = tiny_engine.SOURCE.replace(ENDING, ending)
        assert ENDING in tiny_engine.SOURCE
        (tmp_path / "ids").write_text("5,6,7")
        names = {"MODEL": model, "TOKENS_FILE": "ids", "DUMP": "dump"}
        environment = {f"LOCKSTEP_{name}": str(value) for name, value in names.items()}
        program = tiny_engine.build(tmp_path / "engine", source)
        subprocess.run([program], cwd=tmp_path, env=environment, check=False)
        return ("check", tmp_path / "dump", "--model", model)

    return run


@pytest.mark.parametrize(
    "ending",
    ["return 0;", 'exit(chdir("/"));', "lockstep_dump_close(&dump); _exit(0);", ENDING],
)
def test_a_c_engine_that_ends_normally_passes(run_engine, ending):
    passes(*run_engine(ending))


@pytest.mark.parametrize(
    "ending",
    [
        "abort();",
        "if (fork() == 0) exit(0); sleep(1); abort();",
        'lockstep_dump_f32(&dump, -1, "no/such", x, 1, 1); return 0;',
    ],
)
def test_a_c_engine_that_crashes_or_cannot_write_does_not(run_engine, ending):
    assert "did not finish" in refusal(*run_engine(ending))


def test_a_rerun_into_an_old_folder_does_not_pass_for_the_new_run(run_engine, tmp_path):
    passes(*run_engine(ENDING))
    command = run_engine(ENDING)
    assert "older dump" in refusal(*command)
    (tmp_path / "dump" / "UNFINISHED").unlink()
    passes(*command)
    shutil.rmtree(tmp_path / "dump")
    passes(*run_engine(ENDING))


def test_under_run_the_exit_status_tells_that_it_finished(model, tmp_path):
    source = tiny_engine.SOURCE.replace(ENDING, "_exit(0);")
    passes("verify", model, "--run", tiny_engine.build(tmp_path / "engine", source))


def test_the_c_header_writes_meta_json(run_engine):
    meta = 'return lockstep_dump_meta(&dump, "{\\"backend\\": \\"mine\\"}");'
    assert "the mine backend" in passes(*run_engine(meta))["run"]["candidate"]
