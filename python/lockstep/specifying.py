"""Makes PyTorch code the specification. The package works without PyTorch, so imports are late."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lockstep.describing.views import CannotDescribe
from lockstep.dump import PathLike
from lockstep.judging import CouldNotJudge


def assert_close(
    actual: Any,
    formula: Callable[..., Any],
    *inputs: Any,
    precision: str | None = None,
    numerics: str | Sequence[str] = (),
) -> None:
    """Fails unless `actual` is what formula(*inputs) gives, within the rounding of its dtypes.

    `formula` is a plain PyTorch function or module. `actual` is one tensor or several; it and the
    inputs may come from PyTorch, MLX, JAX or numpy. A kernel that may keep less than f32 says so
    with `precision`: "tf32", "f16" or "bf16". `numerics` has words of --numerics, such as
    "split_k=8". Raises CouldNotJudge if the formula has an op that Lockstep lacks, or if zeros
    would have passed.
    """
    __tracebackhide__ = True
    from lockstep.formulas.closeness import failures_of

    if precision not in (None, "tf32", "f16", "bf16"):
        raise ValueError(f"precision may be 'tf32', 'f16' or 'bf16', not {precision!r}")
    words = numerics.split() if isinstance(numerics, str) else numerics
    try:
        failures = failures_of(actual, formula, inputs, precision, words)
    except CannotDescribe as error:
        raise CouldNotJudge(f"the formula cannot be judged: {error}") from None
    if failures:
        raise AssertionError("\n".join(failures))


def describe(module: Any, folder: PathLike, *example_inputs: Any) -> Path:
    """Writes a torch.nn.Module and its weights to `folder`, which commands then take as MODEL.

    The folder must be empty. A causal language model, whose one input is ids, then serves
    sequences as long as the example. Any other module serves inputs of the example's shapes.
    """
    from lockstep.formulas.modules import write_module

    try:
        write_module(module, Path(folder), example_inputs)
    except CannotDescribe as error:
        raise CouldNotJudge(f"the module cannot be described: {error}") from None
    return Path(folder)
