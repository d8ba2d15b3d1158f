#!/usr/bin/env python3
"""Plants every fault in each precision, and prints what Lockstep makes of it as Markdown."""

import argparse
import json
import os
import random
import string
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Verdict = dict[str, Any]

PROGRAM = os.environ.get("LOCKSTEP_PROGRAM", str(Path(__file__).parents[1] / "build" / "lockstep"))
PRECISIONS = ("f32", "f16", "bf16")
LAYERS = 6
TOKENS = 64
STEPS = "40,20,1"

# Beside the plain one, a model for each fault that needs some feature.
MODELS = {
    "plain": "",
    "biases": "--biases",
    "q4_0": "--type q4_0",
    "qk-norm": "--family qwen3",
    "capped": "--family gemma2 --score-cap 5 --logit-cap 5",
    "scaled": "--rope-scaling llama3 --original-context 128",
    "windowed": "--family mistral --window 16",
    "sharp": "--qk-spread 6",
    "loud": "--embed-spread 30",
}
ONLY_IN_GGUF = "q4_0"
ATTENTION = ("attn_scores", "attn_probs", "attn_context")
OUTSIDE_LAYERS = ("tokens", "positions", "embed", "logits")
# No backend has experts, a sampler, ranks or such weights, so these cannot be planted.
ONLY_NAMED = (
    "routed-scale topk-unnormalised topk-normalised router-bias-in-weights shared-expert-dropped "
    "scale-dropped scale-inverted scale-wrong-axis zero-point-wrong packing-order "
    "group-index-ignored adapter-scale quantised partial-sum sampled-impossible token-not-fed "
    "wrong-constant wrong-function op-skipped wrong-weight wrong-input wrong-keys permuted "
    "not-written tokenizer-differs template-differs stop-differs temperature-applied other-weights "
    "preprocessing-differs"
).split()

# By fault: the sites at which it may first show, and its model. Each has its default VALUE.
PLANS: dict[str, tuple[tuple[str, ...], str]] = {
    "token-repeated": (("tokens",), "plain"),
    "bos-missing": (("tokens",), "plain"),
    "bos-doubled": (("tokens",), "plain"),
    "sampled-wrong-row": (("tokens",), "plain"),
    "positions-gap": (("positions",), "plain"),
    "embed-scale": (("embed",), "plain"),
    "norm-eps": (("attn_norm",), "plain"),
    "norm-gain-offset": (("attn_norm",), "plain"),
    "qk-norm-skipped": (("q_norm",), "qk-norm"),
    "gate-up-swapped": (("ffn_act",), "plain"),
    "activation-kind": (("ffn_act",), "plain"),
    "residual-normed": (("attn_residual",), "plain"),
    "weight-transposed": (("q_proj",), "plain"),
    "weight-wrong-layer": (("q_proj",), "plain"),
    "tail-skipped": (("q_proj",), "plain"),
    "bias-dropped": (("q_proj",), "biases"),
    "dequant-nibble-order": (("q_proj",), "q4_0"),
    "dequant-offset": (("q_proj",), "q4_0"),
    "head-tied": (("logits",), "plain"),
    "rope-pairing": (("q_rope",), "plain"),
    "rope-theta": (("q_rope",), "plain"),
    "rope-scaling": (("q_rope",), "scaled"),
    "rope-same-position": (("q_rope",), "plain"),
    "rope-position-restart": (("q_rope",), "plain"),
    "rope-position-offset": (("q_rope",), "plain"),
    "rope-low-precision": (("q_rope",), "plain"),
    "attn-scale": (ATTENTION, "plain"),
    "softcap-missing": (ATTENTION, "capped"),
    "gqa-mapping": (ATTENTION, "plain"),
    "mask-missing": (ATTENTION, "plain"),
    "mask-offset": (ATTENTION, "plain"),
    "window-ignored": (ATTENTION, "windowed"),
    "softmax-unstable": (ATTENTION, "sharp"),
    "cache-overread": (ATTENTION, "plain"),
    "cache-stride": (ATTENTION, "plain"),
    "cache-stale": (ATTENTION, "plain"),
    "cache-k-as-v": (("attn_context",), "plain"),
    "fp16-overflow": (("attn_norm",), "loud"),
    "precision-lower": (ATTENTION, "plain"),
}


def lockstep(*arguments: object) -> str:
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if result.returncode not in (0, 1):
        raise RuntimeError(f"{arguments}: {result.stderr}")
    return result.stdout


@dataclass(frozen=True)
class Trial:
    """A run with one fault or, if `fault` is empty, with none."""

    models: Path
    model: str
    fault: str
    precision: str
    seed: int
    backend: str = "avx"

    @property
    def path(self) -> Path:
        return self.models / f"{self.model}-{self.seed}.gguf"

    @property
    def layer(self) -> int | None:
        if not self.fault or PLANS[self.fault][0][0] in OUTSIDE_LAYERS:
            return None
        return random.Random(f"{self.fault} {self.seed}").randrange(LAYERS)

    def make_model(self, suffix: str = ".gguf") -> Path:
        recipe = MODELS[self.model].split()
        path = self.path.with_suffix(suffix)
        lockstep("make-model", "-o", path, "--layers", LAYERS, "--seed", self.seed, *recipe)
        return path

    def job(self) -> list[object]:
        ids = [1, *random.Random(self.seed).sample(range(3, 512), TOKENS - 1)]
        return [
            "--tokens",
            ",".join(map(str, ids)),
            "--steps",
            STEPS,
            "--threads",
            1,
            "--products",
            "openblas",
        ]

    def engine(self) -> list[object]:
        where = "" if self.layer is None else f"@{self.layer}"
        planted = ["--inject", self.fault + where] if self.fault else []
        numerics = ["--backend", self.backend, "--precision", self.precision]
        return [self.path, *self.job(), *numerics, *planted]


def by_replay(trial: Trial) -> Verdict:
    verdict: Verdict = json.loads(lockstep("verify", *trial.engine(), "--json", "-"))
    return verdict


def by_layer_outputs(trial: Trial) -> Verdict:
    sites = ("--sites", "layer_out")
    verdict: Verdict = json.loads(lockstep("verify", *trial.engine(), *sites, "--json", "-"))
    return verdict


def by_described_graph(trial: Trial) -> Verdict:
    run = (
        trial.path.with_suffix(""),
        *trial.engine()[1:],
        "--graph",
        trial.path.with_suffix(".json"),
    )
    verdict: Verdict = json.loads(lockstep("verify", *run, "--json", "-"))
    return verdict


def by_golden(trial: Trial) -> Verdict:
    golden = trial.path.with_suffix(".h5")
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.h5")
        lockstep("trace", *trial.engine(), "-o", trace)
        verdict: Verdict = json.loads(lockstep("diff", golden, trace, "--no-replay", "--json", "-"))
    return verdict


def scramble(dump: Path, seed: str) -> None:
    """Gives every site's files a name that tells nothing, not even the layer or the order."""
    names: dict[str, str] = {}
    draw = random.Random(seed)
    for file in sorted(dump.glob("step*/*.npy")):
        site, is_list, _ = file.name.removesuffix(".npy").partition(".rows")
        if site not in ("tokens", "positions", "sequences", "rewind", "quantize", "sampled"):
            name = names.setdefault(site, "".join(draw.choices(string.ascii_lowercase, k=12)))
            file.rename(file.with_name(f"{name}{is_list}.npy"))


def by_value(trial: Trial) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch:
        trace, dump = Path(scratch, "trace.h5"), Path(scratch, "dump")
        lockstep("trace", *trial.engine(), "-o", trace)
        lockstep("export", trace, "-o", dump)
        scramble(dump, f"{trial.fault} {trial.precision} {trial.seed}")
        job = [word for word in trial.job() if word not in ("--steps", STEPS)]
        verdict: Verdict = json.loads(lockstep("check", dump, *job, "--match", "--json", "-"))
    return verdict


METHODS: dict[str, Callable[[Trial], Verdict]] = {
    "every site": by_replay,
    "described graph": by_described_graph,
    "layer outputs": by_layer_outputs,
    "golden": by_golden,
    "scrambled names": by_value,
}


def outcomes(trial: Trial, method: str) -> list[str]:
    if method == "described graph" and trial.model == ONLY_IN_GGUF:
        return []
    verdict = METHODS[method](trial)
    first = verdict["first"]
    if not trial.fault:
        return ["clean", *(["false alarm"] if first else [])]
    found = ["planted"]
    if any(finding["cause"] not in (None, trial.fault) for finding in verdict["findings"]):
        found.append("misnamed")
    if first is None:
        return found
    sites = PLANS[trial.fault][0]
    placed = first["layer"] == trial.layer and first["site"] in sites
    if method == "layer outputs" and first["site"] == "layer_out":
        placed = first["layer"] == (0 if sites == ("embed",) else trial.layer)
    return found + ["placed"] * placed + ["named"] * (placed and first["cause"] == trial.fault)


def measure(seeds: list[int], models: Path) -> Counter[tuple[str, str, str, str]]:
    """Counts by method, precision, fault and outcome."""
    listed = [fault["id"] for fault in json.loads(lockstep("faults", "--json", "-"))["faults"]]
    if [fault for fault in listed if fault not in ONLY_NAMED] != list(PLANS):
        raise RuntimeError("PLANS must list the faults of `lockstep faults`, in its order")
    trials = []
    for seed in seeds:
        for model in MODELS:
            clean = Trial(models, model, "", "", seed)
            clean.make_model()
            lockstep("golden", clean.path, *clean.job(), "-o", clean.path.with_suffix(".h5"))
            if model != ONLY_IN_GGUF:
                lockstep("describe", clean.make_model(""), "-o", clean.path.with_suffix(".json"))
            faults = ["", *(fault for fault, plan in PLANS.items() if plan[1] == model)]
            trials += [Trial(models, model, f, p, seed) for f in faults for p in PRECISIONS]
    counts: Counter[tuple[str, str, str, str]] = Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for method in METHODS:
            for trial, found in zip(
                trials, pool.map(outcomes, trials, [method] * len(trials)), strict=True
            ):
                counts.update((method, trial.precision, trial.fault, outcome) for outcome in found)
    return counts


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def render(counts: Counter[tuple[str, str, str, str]]) -> str:
    """The totals, and then each fault that some run missed."""

    def total(method: str, outcome: str) -> str:
        return " / ".join(
            str(sum(counts[method, precision, fault, outcome] for fault in ("", *PLANS)))
            for precision in PRECISIONS
        )

    def shortfalls(method: str, fault: str) -> str:
        found = []
        for precision in PRECISIONS:
            planted, placed, named = (
                counts[method, precision, fault, key] for key in ("planted", "placed", "named")
            )
            if method == "golden" and placed < planted:  # which names no cause in an op
                found.append(f"{precision} {placed}")
            elif method != "golden" and named < planted:
                found.append(f"{precision} {placed}, {named}")
        return "; ".join(found)

    outcomes = ["planted", "placed", "named", "misnamed", "clean", "false alarm"]
    totals = [[method, *(total(method, outcome) for outcome in outcomes)] for method in METHODS]
    missed = [[f"`{fault}`", *(shortfalls(method, fault) for method in METHODS)] for fault in PLANS]
    return "\n\n".join(
        [
            _table([" / ".join(PRECISIONS), *outcomes], totals),
            _table(["placed, named", *METHODS], [row for row in missed if any(row[1:])]),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203])
    with tempfile.TemporaryDirectory() as models:
        print(render(measure(parser.parse_args().seeds, Path(models))))


if __name__ == "__main__":
    main()
