"""Times `check` beside the engine, beside itself on a failing trace, and as its job grows.

Usage: python -m scripts.benchmark_judging JOB [MODEL]. Every figure is a whole process, but for the
prefill, and every ratio is of the medians of interleaved runs.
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
    layers = ("--layers", options.layers) if options.layers else ()
    run("make-model", "-o", model, "--shape", "1b", "--type", "bf16", *layers)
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


def write_reply(model: object, folder: Path, tokens: int) -> Path:
    """Its second half is generated, with the 20 likeliest tokens beside each."""
    trace, prompt = folder / "reply.h5", tokens // 2
    job = [*input_of(tokens, folder), "--precision", "bf16", "--sites", "logits"]
    run("trace", model, *job, "-o", trace)
    with h5py.File(trace) as file:
        ids, logits = file["tokens"][:].tolist(), file["logits"][prompt - 1 : -1].astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    reply = {
        "prompt_ids": ids[:prompt],
        "output_ids": ids[prompt:],
        "logprobs": [row[chosen] for row, chosen in zip(logprobs, ids[prompt:], strict=True)],
        "top_logprobs": [{str(i): row[i] for i in np.argsort(-row)[:20]} for row in logprobs],
    }
    (folder / "replies.jsonl").write_text(json.dumps(reply))
    return folder / "replies.jsonl"


def with_few_sites(folder: Path, options: argparse.Namespace) -> None:
    tokens = 256
    timers: dict[str, Timer] = {"prefill": partial(prefill_seconds, options.model, tokens)}
    for sites in ("layer_out,logits", "logits"):
        job = [options.model, *input_of(tokens, folder), "--precision", "bf16", "--sites", sites]
        run("trace", *job, "-o", trace := folder / f"{sites}.h5")
        timers[sites] = partial(seconds, "check", trace)
    replies = write_reply(options.model, folder, tokens)
    timers["replies"] = partial(seconds, "check", replies, "--model", options.model)
    took = medians(timers, options.runs)
    for name, one in took.items():
        print(f"{name} {one:.2f} s = {one / took['prefill']:.1f} prefills")


def seconds_and_memory(*words: object) -> str:
    command = ["/usr/bin/time", "-f", "%e s and %M kB", PROGRAM, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stderr.splitlines()[-1]


def record_a_scan(model: Path, dump: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    import lockstep
    from scripts import tiny_models

    engine = AutoModelForCausalLM.from_pretrained(tiny_models.save("mamba2", model))
    with torch.no_grad(), lockstep.record(engine, dump):
        engine(torch.arange(3, 123).reshape(10, 12))


def as_the_job_grows(folder: Path, _options: argparse.Namespace) -> None:
    graph = folder / "graph.json"
    record_a_scan(folder / "mamba", folder / "scanned")
    for tokens in (204, 2048):
        run("describe", folder / "mamba", "--max-tokens", tokens, "-o", graph)
        print(f"a scan under a graph of {tokens}:", end=" ")
        print(seconds_and_memory("check", folder / "scanned", "--graph", graph))
    run("make-model", "-o", folder / "long", "--context", 131072)
    for tokens in (13107, 131072):
        print(f"describing {tokens} tokens:", end=" ")
        print(seconds_and_memory("describe", folder / "long", "--max-tokens", tokens, "-o", graph))
    for layers in (12, 120):
        model, trace, dump = (folder / f"{name}{layers}" for name in ("model", "trace", "dump"))
        run("make-model", "-o", model, "--layers", layers)
        run("trace", model, "-o", trace)
        run("export", trace, "-o", dump)
        for file in dump.glob("step*/layers.*.npy"):
            file.rename(file.with_name(file.name.replace("layers.", "own").replace("_", "")))
        print(f"pairing {layers} layers:", seconds_and_memory("check", dump, "--match"))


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
    took = seconds_and_memory("check", trace, "--rows", 128, "--json", folder / "v.json")
    rows = json.loads((folder / "v.json").read_text())["coverage"]["rows"]
    print(f"engine {engine:.1f} s; {rows} rows of {trace.stat().st_size / 1e9:.1f} GB in {took}")


def main() -> None:
    jobs = {
        "prefill": beside_the_prefill,
        "few-sites": with_few_sites,
        "growth": as_the_job_grows,
        "explaining": beside_a_pass,
        "long": on_a_long_context,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model", nargs="?", help="for `few-sites` and `explaining`")
    parser.add_argument("--layers", type=int, help="for `prefill`: how many of the 1B shape's")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        jobs[options.job](Path(folder), options)


if __name__ == "__main__":
    main()
