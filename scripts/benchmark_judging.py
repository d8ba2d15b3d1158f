"""Times `check` beside the engine, beside itself on a failing trace, and on a long context.

Every figure is a whole process, but for the prefill, and a median of interleaved runs.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np

PROGRAM = os.environ.get("LOCKSTEP_PROGRAM", str(Path(__file__).parents[1] / "build" / "lockstep"))
Timer = Callable[[], float]


def run(*words: object) -> str:
    result = subprocess.run([PROGRAM, *map(str, words)], capture_output=True, text=True)
    if result.returncode not in (0, 1):
        raise RuntimeError(result.stderr)
    return result.stdout


def seconds(*words: object) -> float:
    start = time.perf_counter()
    run(*words)
    return time.perf_counter() - start


def medians(timers: dict[str, Timer], runs: int) -> dict[str, float]:
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(runs)]
    return {name: statistics.median(one[name] for one in rounds) for name in timers}


def input_of(count: int, folder: Path, vocab: int = 30000, step: int = 512) -> list[object]:
    file = folder / "tokens.txt"
    file.write_text(",".join(str(1 + 37 * index % (vocab - 1)) for index in range(count)))
    return ["--tokens-file", file, "--steps", step]


def prefill_seconds(model: object, tokens: int) -> float:
    text = run("bench", model, "--prefill", tokens, "--decode", 0, "--repeats", 1)
    return tokens / float(re.findall(r"([\d.]+) tokens/s", text)[0])


def beside_the_prefill(folder: Path, options: argparse.Namespace) -> None:
    model, graph, tokens = folder / "model", folder / "graph.json", 256
    run("make-model", "-o", model, "--shape", "1b", "--type", "bf16")
    run("describe", model, "--max-tokens", tokens, "-o", graph)
    timers: dict[str, Timer] = {"prefill": partial(prefill_seconds, model, tokens)}
    for precision in ("bf16", "f32"):
        trace = folder / f"{precision}.h5"
        run("trace", model, *input_of(tokens, folder), "--precision", precision, "-o", trace)
        timers[precision] = partial(seconds, "check", trace)
    timers["described"] = partial(seconds, "check", folder / "bf16.h5", "--graph", graph)
    took = medians(timers, options.runs)
    for ours, theirs in (("bf16", "prefill"), ("f32", "prefill"), ("described", "bf16")):
        print(f"{ours} {took[ours]:.1f} s / {theirs} {took[theirs]:.1f} s", end=" = ")
        print(f"{took[ours] / took[theirs]:.2f}")


def with_few_sites(folder: Path, options: argparse.Namespace) -> None:
    tokens = 256
    timers: dict[str, Timer] = {"prefill": partial(prefill_seconds, options.model, tokens)}
    for sites in ("layer_out,logits", "logits"):
        job = [options.model, *input_of(tokens, folder), "--precision", "bf16", "--sites", sites]
        run("trace", *job, "-o", trace := folder / f"{sites}.h5")
        timers[sites] = partial(seconds, "check", trace)
    took = medians(timers, options.runs)
    for name, one in took.items():
        print(f"{name} {one:.2f} s = {one / took['prefill']:.1f} prefills")


def pairing_by_value(folder: Path, options: argparse.Namespace) -> None:
    for layers in (12, 120):
        model, trace, dump = (folder / f"{name}{layers}" for name in ("model", "trace", "dump"))
        run("make-model", "-o", model, "--layers", layers)
        run("trace", model, "-o", trace)
        run("export", trace, "-o", dump)
        for file in dump.glob("step*/layers.*.npy"):
            file.rename(file.with_name(file.name.replace("layers.", "own").replace("_", "")))
        took = medians({"": partial(seconds, "check", dump, "--match")}, options.runs)
        print(f"{layers} layers: {took['']:.2f} s")


def jitter(trace: Path) -> None:
    """Spoils every site in a way that no change explains, which is the dearest case."""
    chance = np.random.default_rng(0)

    def spoil(_name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.dtype == np.float32:
            item[...] = item[()] * chance.normal(1, 0.2, item.shape)
            item.attrs.clear()

    with h5py.File(trace, "r+") as file:
        file.visititems(spoil)


def beside_a_pass(folder: Path, options: argparse.Namespace) -> None:
    for tokens in (40, 256):
        for sites in ("", "layer_out,logits"):
            job = [options.model, *input_of(tokens, folder), "--precision", "bf16"]
            timers: dict[str, Timer] = {}
            for fault in ("none", "rope-theta", "tail-skipped", "jitter"):
                trace = folder / f"{fault}.h5"
                planted = () if fault in ("none", "jitter") else ("--inject", fault)
                run("trace", *job, "--sites", sites, *planted, "-o", trace)
                timers[fault] = partial(seconds, "check", trace)
            jitter(folder / "jitter.h5")
            took = medians(timers, options.runs)
            passing = took.pop("none")
            more = ", ".join(f"{fault} +{one - passing:.1f} s" for fault, one in took.items())
            print(f"{tokens} tokens, {sites or 'every site'}: a pass {passing:.1f} s; {more}")


def on_a_long_context(folder: Path, _options: argparse.Namespace) -> None:
    model, trace, vocab = folder / "model.gguf", folder / "trace.h5", 512
    shape = ("--shape", "135m", "--layers", 2, "--vocab", vocab, "--context", 32768)
    run("make-model", "-o", model, *shape)
    job = [model, *input_of(32768, folder, vocab)]
    engine = seconds("trace", *job, "--sites", "logits", "-o", trace)
    run("trace", *job, "-o", trace)
    command = [PROGRAM, "check", str(trace), "--rows", "128", "--json", str(folder / "v.json")]
    start = time.perf_counter()
    _, _, usage = os.wait4(os.spawnv(os.P_NOWAIT, PROGRAM, command), 0)
    took = time.perf_counter() - start
    rows = json.loads((folder / "v.json").read_text())["coverage"]["rows"]
    print(f"engine {engine:.1f} s; {rows} rows of {trace.stat().st_size / 1e9:.1f} GB", end=" ")
    print(f"judged in {took:.1f} s and {usage.ru_maxrss / 1000:.0f} MB")


def main() -> None:
    jobs = {
        "prefill": beside_the_prefill,
        "few-sites": with_few_sites,
        "pairing": pairing_by_value,
        "explaining": beside_a_pass,
        "long": on_a_long_context,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model", nargs="?", help="for `few-sites` and `explaining`")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        jobs[options.job](Path(folder), options)


if __name__ == "__main__":
    main()
