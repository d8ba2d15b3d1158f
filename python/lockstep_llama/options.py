"""The command's options, with the defaults that `lockstep verify --run` gives."""

import getopt
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lockstep_llama import Refusal

USAGE = """\
Records llama.cpp as a Lockstep dump folder.

Usage: lockstep-llama --model MODEL.gguf --output DIR (--prompt TEXT | --tokens 1,2,3)
  --tokens-file F       in place of those: the ids in a file
  --prompts-file F      or a line of ids for each of several parallel sequences
  --image F --mmproj F  or an image, and the file of the tower that is then recorded
  --steps 28,10,1       rows in each call; the last size repeats (default: one call)
  --library PATH        libllama, or its folder
                        (default: that of the llama-server on PATH, or else llama-cpp-python's)
  --device NAME         cpu (default), gpu for the first one, or a name such as Vulkan0 or CUDA0
  --gpu-layers N        layers on that device (default: all)
  --observe WHAT        all: every node of ggml's graph; kept: those that leave fused kernels on;
                        auto: all, if the logits then stay the same, and else kept;
                        logits: nothing else; sites: a built-in family's sites
                        (default: sites for such a family on the CPU, and else auto)
  --flash-attn on|off   default: on
  --kv TYPE             f32, f16 (default), bf16, q8_0 or q4_0
  --set KEY=NUMBER      overrides a real-valued setting of the model; may be repeated
  --threads N

Under `lockstep verify MODEL --run lockstep-llama` it needs no arguments.
"""

# With ggml's numbers for them, which GGUF files store and which therefore never change.
CACHE_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2}

_VARIABLES = {
    "--model": "LOCKSTEP_MODEL",
    "--output": "LOCKSTEP_DUMP",
    "--tokens-file": "LOCKSTEP_TOKENS_FILE",
    "--steps": "LOCKSTEP_STEPS",
}
_NAMES = (
    "model output prompt tokens tokens-file prompts-file steps library device gpu-layers observe "
    "flash-attn kv set threads image mmproj"
).split()


@dataclass
class Options:
    model: Path
    output: Path
    prompt: str | None
    tokens: list[int]  # empty if there is a prompt, or several
    prompts: list[list[int]]
    step_sizes: list[int]  # empty for one call
    sequences: list[int]  # of each token; empty if there is only one
    rewinds: list[int]  # (step, sequence, length) triples
    library: Path | None
    device: str
    gpu_layers: int | None
    observe: str | None
    flash_attention: bool
    cache: str
    overrides: dict[str, float]
    threads: int
    image: Path | None
    mmproj: Path | None


def _numbers_in(text: str, what: str, least: int = 0) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    if not words or not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise Refusal(f"{what} must be whole numbers between commas")
    if min(map(int, words)) < least:
        raise Refusal(f"{what} must be at least {least}")
    return [*map(int, words)]


def _text_in(file: str, what: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"cannot open the {what} '{file}': {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"the {what} '{file}' is not UTF-8 text") from error


def _one_of(value: str, choices: Collection[str], what: str) -> str:
    if value not in choices:
        *most, last = choices
        raise Refusal(f"{what} must be {', '.join(most)} or {last}")
    return value


def _override(text: str) -> tuple[str, float]:
    key, _, number = text.partition("=")
    try:
        if 0 < len(os.fsencode(key)) < 128:
            return key, float(number)
    except ValueError:
        pass
    raise Refusal("--set takes KEY=NUMBER")


def _input(given: dict[str, str]) -> tuple[list[int], list[list[int]]]:
    if file := given.get("--prompts-file"):
        lines = [line for line in _text_in(file, "--prompts-file").splitlines() if line.strip()]
        if not lines:
            raise Refusal("the --prompts-file holds no ids")
        return [], [_numbers_in(line, "--prompts-file") for line in lines]
    if "--prompt" in given or "--image" in given:
        return [], []
    if "--tokens" in given:
        return _numbers_in(given["--tokens"], "--tokens"), []
    if file := given.get("--tokens-file"):
        return _numbers_in(_text_in(file, "--tokens-file"), "--tokens-file"), []
    raise Refusal("give --prompt, --tokens, --tokens-file or --prompts-file")


def parse(arguments: list[str]) -> Options | None:
    """None if the user asks for help."""
    try:
        # Unlike argparse, this takes a prompt that starts with a dash.
        pairs, rest = getopt.getopt(arguments, "h", ["help", *(f"{name}=" for name in _NAMES)])
    except getopt.GetoptError as error:
        raise Refusal(f"{error}; try --help") from error
    if rest:
        raise Refusal("every argument needs an option's name; try --help")
    given = {name: os.environ[key] for name, key in _VARIABLES.items() if key in os.environ}
    # Lockstep also says f32 when no cache was asked for, and then llama.cpp's default should stand.
    if os.environ.get("LOCKSTEP_KV", "f32") != "f32":
        given["--kv"] = os.environ["LOCKSTEP_KV"]
    given |= dict(pairs)
    if "--help" in given or "-h" in given:
        return None
    for name in ("--model", "--output"):
        if not given.get(name):
            raise Refusal(f"give {name}")
    if ("--image" in given) != ("--mmproj" in given):
        raise Refusal("give --image and --mmproj together")

    def numbers(name: str, least: int) -> list[int]:
        return _numbers_in(given[name], name, least) if name in given else []

    def asked_by_lockstep(variable: str, is_file: bool) -> list[int]:
        text = os.environ.get(variable)
        return _numbers_in(_text_in(text, variable) if is_file else text, variable) if text else []

    tokens, prompts = _input(given)
    observe = given.get("--observe")
    modes = "all", "kept", "auto", "logits", "sites"
    flash = _one_of(given.get("--flash-attn", "on"), ("on", "off"), "--flash-attn")
    return Options(
        model=Path(given["--model"]),
        output=Path(given["--output"]),
        prompt=given.get("--prompt"),
        tokens=tokens,
        prompts=prompts,
        step_sizes=numbers("--steps", 1),
        sequences=asked_by_lockstep("LOCKSTEP_SEQUENCES_FILE", True),
        rewinds=asked_by_lockstep("LOCKSTEP_REWINDS", False),
        library=Path(given["--library"]) if "--library" in given else None,
        device=given.get("--device", "gpu" if "--gpu-layers" in given else "cpu"),
        gpu_layers=next(iter(numbers("--gpu-layers", 0)), None),
        observe=None if observe is None else _one_of(observe, modes, "--observe"),
        flash_attention=flash == "on",
        cache=_one_of(given.get("--kv", "f16"), CACHE_TYPES, "--kv"),
        overrides=dict(_override(value) for name, value in pairs if name == "--set"),
        threads=next(iter(numbers("--threads", 1)), os.cpu_count() or 1),
        image=Path(given["--image"]) if "--image" in given else None,
        mmproj=Path(given["--mmproj"]) if "--mmproj" in given else None,
    )
