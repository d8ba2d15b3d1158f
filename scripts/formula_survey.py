"""Judges right and subtly wrong kernels with assert_close, and with PyTorch's own.

Usage: python -m scripts.formula_survey [--only PATTERN] [--without PATTERN] [--seed N] [--verbose]

It needs torch, mlx, onnxruntime and triton, and lockstep on PATH. It prints Markdown tables, and
fails if there is a false alarm.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import lockstep
from lockstep.formulas.frameworks import as_tensor
from scripts.formulas import by_row, mixing
from scripts.formulas.case import Case
from scripts.formulas.engines import right_kernels

CASES = by_row.CASES | mixing.CASES
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES: dict[str, dict[str, float]] = {"defaults": {}, "0.01": {"rtol": 0.01, "atol": 0.01}}


@dataclass
class Run:
    formula: str
    dtype: str
    kernel: str
    is_right: bool
    outcome: str  # "pass", "fail" or "refused"
    report: str
    passes_pytorch: dict[str, bool]  # by tolerance

    def __str__(self) -> str:
        return f"{self.formula}, {self.kernel} ({self.dtype})"


def _judged(actual: Any, case: Case, inputs: list[Any]) -> tuple[str, str]:
    try:
        lockstep.assert_close(actual, case.formula, *inputs)
    except AssertionError as error:
        return "fail", str(error)
    except lockstep.CouldNotJudge as error:
        return "refused", str(error)
    return "pass", ""


def _passes_pytorch(actual: Any, expected: list[Any], tolerance: dict[str, float]) -> bool:
    try:
        torch.testing.assert_close([*map(as_tensor, tree_leaves(actual))], expected, **tolerance)
    except AssertionError:
        return False
    return True


def runs_of(
    name: str, dtype: str, seed: int = 0, without: str = "^$", with_wrong: bool = True
) -> Iterator[Run]:
    case = CASES[name]
    torch.manual_seed(seed)
    inputs = [
        one.to(DTYPES[dtype]) if one.dtype == torch.float32 and index not in case.keeps_f32 else one
        for index, one in enumerate(case.inputs())
    ]
    expected = tree_leaves(case.formula(*inputs))

    def run(kernel: str, is_right: bool, actual: Any) -> Run:
        passes = {key: _passes_pytorch(actual, expected, one) for key, one in TOLERANCES.items()}
        return Run(name, dtype, kernel, is_right, *_judged(actual, case, inputs), passes)

    for software, kernel in right_kernels(case).items():
        if re.search(without, software):
            continue
        try:
            actual = kernel(*inputs)
        except Exception as error:  # it lacks an op or this type
            print(f"not run: {name}, {software} ({dtype}): {error!r:.100}", file=sys.stderr)
            continue
        yield run(software, True, actual)
    wide = [one.float() if one.dtype in DTYPES.values() else one for one in inputs]
    for fault, kernel in case.wrong.items() if with_wrong else ():
        results = zip(tree_leaves(kernel(*wide)), expected, strict=True)
        yield run(fault, False, [one.to(like.dtype) for one, like in results])


def _print_tables(runs: list[Run]) -> None:
    def row(label: str, some: list[Run]) -> None:
        counts = [sum((one.outcome == "pass") != one.is_right for one in some)]
        counts += [
            sum(one.passes_pytorch[key] != one.is_right for one in some) for key in TOLERANCES
        ]
        print(f"| {label} | {len(some)} | {' | '.join(map(str, counts))} |")

    right = [one for one in runs if one.is_right]
    wrong = [one for one in runs if not one.is_right]
    print(f"{len({one.formula for one in runs})} formulas\n")
    print("| kernels | runs | Lockstep | PyTorch's defaults | `rtol = atol = 0.01` |")
    print("| --- " * 5 + "|")
    for software in dict.fromkeys(one.kernel for one in right):
        row(
            f"right, from {software}: false alarms",
            [one for one in right if one.kernel == software],
        )
    for dtype in DTYPES:
        row(f"wrong, in {dtype}: missed", [one for one in wrong if one.dtype == dtype])
    causes = Counter("  cause " in one.report for one in wrong if one.outcome == "fail")
    print(f"\nA cause is named for {causes[True]} of the {causes.total()} that fail.\n")
    for one in runs:
        if one.outcome != ("pass" if one.is_right else "fail"):
            print(f"- {'missed' if one.outcome == 'pass' else one.outcome}: {one}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the formulas")
    parser.add_argument("--without", default="^$", help="a pattern, such as 'compile|Triton'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each failure's report")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    runs = []
    for name in filter(re.compile(arguments.only).search, CASES):
        for dtype in DTYPES:
            for run in runs_of(name, dtype, arguments.seed, arguments.without):
                runs.append(run)
                if arguments.verbose and run.report:
                    print(
                        f"{'RIGHT' if run.is_right else 'wrong'}: {run}: {run.report}",
                        file=sys.stderr,
                    )
    _print_tables(runs)
    sys.exit(any(one.is_right and one.outcome != "pass" for one in runs))


if __name__ == "__main__":
    main()
