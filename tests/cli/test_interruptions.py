"""Closed streams, signals and limits end a run cleanly."""

import os
import resource
import signal
import subprocess
import time

import pytest

from tests.support.program import PROGRAM, judge, passes, refusal


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", ">&- 2>&-", ">/dev/full 2>&1"])
def test_an_error_without_standard_error(redirection):
    command = f'"$0" verify no-such-model {redirection}'
    assert subprocess.run(["sh", "-c", command, PROGRAM], check=False).returncode == 2


def test_a_closed_standard_output_is_an_error():
    result = subprocess.run(["sh", "-c", '"$0" verify >&-', PROGRAM], capture_output=True)
    assert (result.returncode, b"cannot write" in result.stderr) == (2, True)


def start_with_engine(tmp_path, engine, **options):
    (tmp_path / "scratch").mkdir()
    mark = tmp_path / "pid"
    command = [PROGRAM, "verify", "--run", f"echo $$ > {mark}; {engine}"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    process = subprocess.Popen(command, env=environment, **options)
    while process.poll() is None and not (mark.exists() and mark.read_text()):
        time.sleep(0.01)
    return process, int(mark.read_text())


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGXCPU, signal.SIGPIPE])
def test_a_signal_stops_the_engine_and_leaves_nothing(tmp_path, how):
    def heed():
        signal.signal(how, signal.SIG_DFL)

    process, engine = start_with_engine(tmp_path, "exec sleep 100", preexec_fn=heed)
    process.send_signal(how)
    assert process.wait() == (-how if how == signal.SIGPIPE else 2)
    with pytest.raises(ProcessLookupError):
        os.kill(engine, 0)
    assert os.listdir(tmp_path / "scratch") == []


def test_nohup_is_respected(tmp_path):
    def ignore():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    options = {"preexec_fn": ignore, "stderr": subprocess.PIPE, "text": True}
    process, _ = start_with_engine(tmp_path, "sleep 0.3; exit 7", **options)
    process.send_signal(signal.SIGHUP)
    assert "exit status 7" in process.communicate()[1]


def test_a_limit_on_file_size_leaves_nothing(gguf, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert "too large" in refusal("trace", gguf, "-o", tmp_path / "t.h5", preexec_fn=limit)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"\\"#"', " '=' "])
def test_a_key_with_too_many_dots(tmp_path, form, part):
    (tmp_path / "gate.toml").write_text("# it's long\n" + form.format(".".join([part] * 200_000)))
    verdict = judge("gate", tmp_path / "gate.toml")
    assert "line 2: a key has more than" in verdict["error"]["message"]


def test_dots_in_text_and_comments_are_no_key(gguf, tmp_path):
    dots = "a." * 30
    lines = [f"models.m = '{gguf}' # {dots}", f'inputs.i.prompt = """"{dots}\n"{dots}""""']
    lines += [f"[[cases]]\nname = '{dots}'\nmodels = 'm'\ninputs = 'i'"]
    lines += ["backends = 'avx'\nprecisions = 'f32'\ncaches = 'f32'"]
    (tmp_path / "gate.toml").write_text("\n".join(lines))
    passes("gate", tmp_path / "gate.toml")
