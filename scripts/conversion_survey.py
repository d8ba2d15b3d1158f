"""Converts a tiny model of each architecture, and prints what `diff-models` says as Markdown.

Usage: python -m scripts.conversion_survey FOLDER [LLAMA_CPP], with architecture_survey.py's folder

With the folder of llama.cpp's source it uses that converter, and otherwise mlx-lm's, in 4 bits. The
conversions are kept beside their sources, so a second run only compares them again.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from scripts import tiny_models  # noqa: F401 (and with it torch, which must come before MLX)


def _to_gguf(source: Path, target: Path) -> None:
    converter: Any = import_module("convert_hf_to_gguf")
    class_of = converter.get_model_class

    def add_only_the_stop(model: Any) -> None:
        model.gguf_writer.add_tokenizer_model("none")
        stops = model.hparams.get("eos_token_id")
        for kind, stop in zip(
            ("eos", "eot", "eom"), np.ravel([] if stops is None else stops), strict=False
        ):
            model.gguf_writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", int(stop))

    def without_tokenizer(*arguments: Any, **options: Any) -> Any:
        kind = class_of(*arguments, **options)
        kind.set_vocab = add_only_the_stop
        kind.no_mtp = True  # the tiny models predict no further tokens
        return kind

    def with_older_names(*arguments: Any, **options: Any) -> Any:
        settings = read_settings(*arguments, **options)
        share = (settings.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
        context = {"n_ctx": settings["n_positions"]} if "n_positions" in settings else {}
        return context | {"rotary_pct": share} | settings

    read_settings = converter.ModelBase.load_hparams
    converter.ModelBase.load_hparams = staticmethod(with_older_names)
    converter.get_model_class = without_tokenizer
    sys.argv = ["", str(source), "--outfile", str(target), "--outtype", "q8_0"]
    converter.main()


def _convert(convert: Callable[[Path, Path], None], source: Path, target: Path) -> bool:
    """In a process of its own, because a converter may exit."""
    if not target.exists():
        child = multiprocessing.get_context("fork").Process(target=convert, args=(source, target))
        child.start()
        child.join()
        if child.exitcode != 0:
            shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
    return target.exists()


def _to_mlx(source: Path, target: Path) -> None:
    from scripts import tiny_mlx

    tiny_mlx.convert(source, target)


def _outcome(source: Path, target: Path) -> str:
    command = [os.environ["LOCKSTEP_PROGRAM"], "diff-models", str(source), str(target), "--json=-"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(source.parent.name, result.stderr.strip(), file=sys.stderr)
    if result.returncode == 1:
        first = json.loads(result.stdout)["first"]
        print(first, file=sys.stderr)
        return f"differs in `{first['name']}`"
    return "agrees" if result.returncode == 0 else "has a gap"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("llama_cpp", type=Path, nargs="?")
    arguments = parser.parse_args()
    if arguments.llama_cpp:
        sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
        import_module("convert_hf_to_gguf")
    convert = partial(_convert, _to_gguf if arguments.llama_cpp else _to_mlx)
    names = defaultdict(list)
    for graph in sorted(arguments.folder.glob("*/graph.json")):
        source = graph.with_name("model")
        target = graph.with_name("model.gguf" if arguments.llama_cpp else "mlx")
        if convert(source, target):
            names[_outcome(source, target)].append(graph.parent.name)
    print("| outcome | count | models |\n| --- | --- | --- |")
    for outcome, kinds in sorted(names.items(), key=lambda row: -len(row[1])):
        print(f"| {outcome} | {len(kinds)} | {', '.join(kinds)} |")


if __name__ == "__main__":
    main()
