"""lockstep-llama as a command: which library it loads, and how it fails."""

import ctypes.util
import json
import os
import resource
import struct
import subprocess

import pytest

from tests.support.llama_cpp import BUILDS, CAPTURE, folder_of, on_each_build, write_launcher
from tests.support.program import passes, refusal


def run(model, dump, *options, program=CAPTURE, **keywords):
    command = [program, "--model", model, "--output", dump, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False, **keywords)


def error_of(*arguments, **keywords):
    result = run(*arguments, **keywords)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


def test_the_library_is_that_of_llama_server_or_else_of_llama_cpp_python(gguf, tmp_path):
    from lockstep_llama.library import find_library

    of_server, of_package = (find_library(folder_of(build)) for build in BUILDS)
    with pytest.MonkeyPatch.context() as patch:
        (tmp_path / "llama-server").symlink_to(folder_of("llama-server") / "llama-server")
        patch.setenv("PATH", str(tmp_path))
        patch.setattr("sys.executable", str(tmp_path / "python"))
        assert find_library(None) == of_server != of_package
        (tmp_path / "llama-server").unlink()
        assert find_library(None) == of_package


def test_a_static_llama_server_is_not_passed_over(gguf, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "llama-server").touch(0o755)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.defpath}"}
    job = gguf, tmp_path / "dump", "--tokens=1"
    assert "static build" in error_of(*job, program=write_launcher(tmp_path), env=environment)


def test_what_is_no_libllama_is_refused(gguf, tmp_path):
    def with_library(library):
        job = gguf, tmp_path / "dump", "--tokens=1", "--library", library
        return error_of(*job, program=write_launcher(tmp_path))

    assert "there is no libllama at" in with_library(tmp_path / "nowhere")
    assert "cannot load libllama" in with_library(gguf)
    other = subprocess.check_output(
        ["c++", f"-print-file-name={ctypes.util.find_library('m')}"], text=True
    )
    assert "it has no function" in with_library(other.strip())


# Each takes the place of one of the real library's functions.
OTHER_BUILDS = {
    "its tensors have other fields": "char* ggml_get_name(char* tensor) { return tensor + 8; }",
    "a context has other parameters": (
        "typedef struct { int fields[40]; } Params;"
        "Params llama_context_default_params(void) { return (Params){{512, 2048, 512, 1}}; }"
    ),
    "crashed (Segmentation fault)": "void* llama_get_logits(void) { return *(void* volatile*)8; }",
}


@on_each_build
@pytest.mark.parametrize("message", OTHER_BUILDS)
def test_a_build_that_is_not_understood_ends_in_a_message(llama_build, gguf, tmp_path, message):
    from lockstep_llama.library import find_library

    real, other = find_library(folder_of(llama_build)), tmp_path / "libllama.so.9"
    linking = "-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", *linking, "-o", other]
    subprocess.run(command, input=OTHER_BUILDS[message], text=True, check=True)
    assert message in error_of(gguf, tmp_path / "dump", "--tokens=1", "--library", other)


def test_fields_are_found_wherever_they_have_moved():
    from lockstep_llama import structs

    for extra in range(4):
        counts = struct.pack(f"{6 + 2 * extra}I", 512, 2048, 512, 1, *[4] * (2 + 2 * extra))
        head = counts + struct.pack("4i6f2I", *[-1] * 4, 0, 0, *[-1] * 4, 0, 0)
        tail = struct.pack(f"2P2i{2 + extra}P6?", 0, 0, 1, 1, *[0] * (2 + extra), 0, 1, 1, 1, 1, 0)
        defaults = structs.Params.from_buffer_copy((head + tail).ljust(1024, b"\xaa"))
        params = bytes(structs.with_fields(defaults, structs.CONTEXT, cb_eval=7, kv_unified=True))
        assert params[: len(head + tail)] == head + struct.pack("P", 7) + tail[8:-1] + b"\x01"


@on_each_build
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --prompt, --tokens"),
        ("--tokens 1,x", "--tokens must be whole numbers"),
        ("--tokens 1,99999", "token 99999 is past the model's"),
        ("--tokens 1 --steps 0", "--steps must be at least 1"),
        ("--tokens 1 --set llama.rope.freq_base", "--set takes KEY=NUMBER"),
        ("--tokens 1 --device TPU7", "no device 'TPU7'; this llama.cpp has cpu"),
        ("--tokens-file nowhere", "cannot open the --tokens-file"),
        ("--tokens 1 --colour red", "--colour not recognized"),
    ],
)
def test_a_bad_option_is_named(gguf, tmp_path, options, message):
    assert message in error_of(gguf, tmp_path / "dump", *options.split())


@on_each_build
def test_a_setting_that_llama_cpp_does_not_use_is_named(gguf, tmp_path):
    options = "--tokens=1", "--set=llama.rope.freq_base=5", "--set=llama.rope.base=5"
    lines = run(gguf, tmp_path / "dump", *options).stderr.splitlines()
    assert [line.split()[-1] for line in lines if "did not use" in line] == ["llama.rope.base"]


@on_each_build
def test_a_run_that_stops_leaves_nothing_that_passes(gguf, tmp_path):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    (tmp_path / "ids").write_text("\ufeff[1,\r\n" + "2, " * 40 + "3]\r\n", encoding="utf-8")
    job = "--tokens-file", tmp_path / "ids", "--steps=1,41"
    error_of(gguf, tmp_path / "dump", *job, preexec_fn=fill_the_disk)
    assert (tmp_path / "dump" / "step1" / "tokens.npy").exists()
    assert "did not finish" in refusal("check", tmp_path / "dump", "--model", gguf)


@on_each_build
def test_an_earlier_dump_is_left_alone(gguf, tmp_path):
    assert run(gguf, tmp_path, "--tokens=1,2").returncode == 0
    assert "is not empty" in error_of(gguf, tmp_path, "--tokens=3")
    assert passes("check", tmp_path)["coverage"]["rows"] == 2
    assert json.loads((tmp_path / "meta.json").read_text())["sealed"]
