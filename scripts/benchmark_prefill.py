"""Times prefill on the reference and on each instruction set, as medians of interleaved runs."""

import argparse
import statistics
import subprocess
import time

BACKENDS = {
    "reference": ["--backend", "reference"],
    **{isa: ["--backend", "avx", "--isa", isa] for isa in ("portable", "avx2", "avx512")},
}


def seconds_for(command: list[str]) -> float | None:
    """The time of the whole process, loading included; None if it failed."""
    start = time.perf_counter()
    failed = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode != 0
    return None if failed else time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    tokens = ",".join(str(1 + index % 255) for index in range(options.tokens))
    prefill = [options.lockstep, "generate", options.model, "--ids", "-n", "1", "--tokens", tokens]
    prefill += ["--steps", str(options.tokens)]
    times: dict[str, list[float]] = {}
    for _ in range(options.runs):
        for name, flags in BACKENDS.items():
            if (seconds := seconds_for(prefill + flags)) is not None:
                times.setdefault(name, []).append(seconds)

    medians = {name: statistics.median(runs) for name, runs in times.items()}
    for name, seconds in medians.items():
        ratio = medians["reference"] / seconds
        print(f"{name:<10}{seconds:8.3f} s{options.tokens / seconds:9.1f} tokens/s{ratio:7.1f}x")


if __name__ == "__main__":
    main()
