"""The wheel of scripts/build-wheel, installed outside the checkout."""

import os
import re
import signal
import site
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from tests.support.llama_cpp import BUILDS, folder_of
from tests.support.pages import run_examples, skip_unless_it_can_run

RECORD = """
import sys, torch, transformers, lockstep
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for folder in ("right", "wrong"):
    with torch.no_grad(), lockstep.record(model, folder):
        model(torch.tensor([[464, 2068, 7586, 21831]]))
    model.transformer.h[5].ln_2.eps = 0.1
lockstep.assert_agrees("right")
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not os.environ.get("LOCKSTEP_WHEEL"):
        pytest.skip("set LOCKSTEP_WHEEL to run this")
    prefix = tmp_path_factory.mktemp("wheel") / "my env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    # It borrows the packages of this Python, which would take minutes to install.
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = ["-m", "pip", "install", "--quiet", "--no-deps", os.environ["LOCKSTEP_WHEEL"]]
    subprocess.run([prefix / "bin" / "python", *install], check=True)
    return prefix


def run_in(folder, *command, **options):
    """With no variable of Lockstep's, and with the environment not on PATH."""
    environment = {"HOME": str(folder), "PATH": os.defpath}
    options = options or {"capture_output": True}
    return subprocess.run(command, cwd=folder, env=environment, text=True, check=False, **options)


def test_it_needs_only_the_libraries_that_every_linux_has(prefix):
    (program,) = prefix.glob("lib/python*/site-packages/lockstep/bin/lockstep")
    found = re.findall(r"lib([\w+]+)\S* => (.*) \(", run_in(prefix, "ldd", program).stdout)
    outside = {name for name, path in found if not Path(path).is_relative_to(prefix)}
    assert "hdf5_serial" in dict(found)
    assert outside <= {"c", "dl", "gcc_s", "m", "pthread", "resolv", "rt", "stdc++", "z"}


def test_the_servers_find_the_same_plugins_as_in_a_checkout(prefix):
    def plugins_in(folder):
        found = PathDistribution(folder).entry_points
        return {(one.group, one.name, one.value) for one in found if one.group.endswith("plugins")}

    (installed,) = prefix.glob("lib/python*/site-packages/lockstep_llm-*.dist-info")
    checkout = Path(__file__).parents[2] / "python/lockstep_plugins.egg-info"
    assert plugins_in(installed) == plugins_in(checkout) != set()


def test_each_start_of_the_readme_reaches_a_pass_and_a_fault(prefix, tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    path = f"{prefix}/bin:{os.defpath}:{Path(sys.executable).parent}"
    skip_unless_it_can_run(readme, path)
    of_the_hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    environment = of_the_hub | {"HOME": str(Path.home()), "PATH": path, "HF_HUB_OFFLINE": "1"}
    environment |= {"LOCKSTEP_CACHE": str(tmp_path / "cache"), "OMP_WAIT_POLICY": "passive"}
    assert run_examples(readme, tmp_path, environment) > 15


def test_it_records_gpt2_and_places_a_fault(prefix, gpt2, tmp_path):
    recorded = run_in(tmp_path, prefix / "bin" / "python", "-c", RECORD, gpt2)
    assert recorded.returncode == 0, recorded.stderr
    judged = run_in(tmp_path, prefix / "bin" / "lockstep", "check", "wrong")
    assert (judged.returncode, judged.stderr.count("error")) == (1, 0)
    assert judged.stdout.startswith("DIVERGED at layer 5, ln_2")


def test_without_its_program_it_starts_the_next_on_path(prefix, tmp_path):
    (folder,) = prefix.glob("lib/python*/site-packages/lockstep/bin")
    moved = folder.rename(folder.with_name("moved"))
    try:
        alone = run_in(tmp_path, "env", f"PATH={prefix}/bin", "lockstep", "verify")
        beside = run_in(tmp_path, "env", f"PATH={prefix}/bin:{moved}", "lockstep", "verify")
    finally:
        moved.rename(folder)
    assert alone.returncode == 2 and "only the Python package" in alone.stderr
    assert beside.stdout.startswith("PASS")


def test_the_command_ends_quietly_when_its_reader_has_gone(prefix):
    reader, writer = os.pipe()
    os.close(reader)
    command = prefix / "bin" / "lockstep"
    result = run_in(prefix, command, "verify", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


@pytest.mark.parametrize("build", BUILDS)
def test_it_holds_llama_cpp_to_the_source(prefix, smollm2, smollm2_quantised, tmp_path, build):
    from tests.support.gguf_files import rewrite

    def judged(model, dump):
        job = "--model", model, "--prompt", "The capital of France is", "--output", dump
        recorder = prefix / "bin" / "lockstep-llama", "--library", folder_of(build)
        assert run_in(tmp_path, *recorder, *job).returncode == 0
        return run_in(tmp_path, prefix / "bin" / "lockstep", "check", dump, "--model", smollm2)

    right = smollm2_quantised("Q4_K_M")
    assert judged(right, "right").stdout.startswith("PASS")
    wrong = rewrite(right, tmp_path / "wrong.gguf", {"llama.rope.freq_base": 10000.0})
    assert judged(wrong, "wrong").stdout.startswith("DIVERGED at layer 0, q_rope")
