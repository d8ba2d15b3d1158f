"""Holds a kernel's results to a formula, by way of a model's folder and a dump."""

import inspect
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import isnan, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from lockstep.describing.views import View
from lockstep.formulas.choices import follow_choice
from lockstep.formulas.frameworks import as_tensor, framework_of
from lockstep.formulas.graph import WholeGraph, longest_outer_axis, write_graph, write_weights
from lockstep.formulas.tape import FLOATS, FormulaTape
from lockstep.judging import CouldNotJudge, run_check
from lockstep.recorders.torch_taps import as_array

_NARROWEST_ROW = 8  # each row has a cost of its own
_ZEROS_WOULD_PASS = ("nothing was judged", "values that were judged are zero")


def _names_of_inputs(formula: Callable[..., Any], count: int) -> list[str]:
    names = [f"input {index}" for index in range(count)]
    with suppress(ValueError):  # PyTorch's own functions have no signature
        parameters = inspect.signature(getattr(formula, "forward", formula)).parameters.values()
        own = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD][:count]
        names[: len(own)] = own
    return names


def _traced(tape: FormulaTape, formula: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    if isinstance(formula, torch.nn.Module):
        tape.name_tensors_of(formula)
    stand_ins = [
        tree_map(lambda one, name=name: tape.without_values(as_tensor(one), name), given)
        for name, given in zip(_names_of_inputs(formula, len(inputs)), inputs, strict=True)
    ]
    with torch.inference_mode(False), tape.running(with_gradients=True):
        results = tree_map(tape.without_values, formula(*stand_ins))
    return [one for one in tree_leaves(results) if one is not None]


def _mismatch_of(name: str, given: Any, due: Any) -> str | None:
    if not isinstance(due, torch.Tensor):
        raise CouldNotJudge(
            f"the formula gives a {type(due).__name__}, and no tensor, as its {name}"
        )
    if not isinstance(given, torch.Tensor):
        return f"the {name} is a {type(given).__name__}, where the formula gives a tensor"
    if given.shape != due.shape:
        return (
            f"the {name} has shape {list(given.shape)}, where the formula gives {list(due.shape)}"
        )
    if given.dtype != due.dtype:
        return f"the {name} is of {given.dtype}, where the formula gives {due.dtype}"
    return None


def _row_axis_of(shape: tuple[int, ...]) -> int | None:
    axis = longest_outer_axis(shape)
    has_rows = axis < len(shape) - 1 and prod(shape) >= _NARROWEST_ROW * shape[axis]
    return axis if has_rows else None


def _usual_numerics(actual: list[Any]) -> list[str]:
    """MLX rounds each step of an activation, and a GPU's tensor cores cut their sums off."""
    words = ["stepwise_activation"] * any(framework_of(one) == "mlx" for one in actual)
    return words + ["truncating_accumulator"] * any(
        getattr(one, "is_cuda", False) for one in actual
    )


def _write_dump(folder: Path, site: str, given: Any, view: View, row_axis: int | None) -> None:
    values = as_array(torch.view_as_real(given) if given.is_complex() else given)
    values = values.reshape(view.shape).astype(
        values.dtype if values.dtype.kind == "f" else float, copy=False
    )
    rows = values[None] if row_axis is None else np.moveaxis(values, row_axis, 0)
    (folder / "step0").mkdir(parents=True)
    np.save(folder / "step0" / "tokens.npy", np.zeros(len(rows), np.int32))
    np.save(folder / "step0" / f"{site}.npy", np.ascontiguousarray(rows).reshape(len(rows), -1))


def _report_on(name: str, dump: Path, model: Path, options: list[str]) -> str | None:
    try:
        verdict, text = run_check(dump, model, options)
    except CouldNotJudge as error:
        if not any(words in str(error) for words in _ZEROS_WOULD_PASS):
            raise
        raise CouldNotJudge(
            f"zeros would have passed for the {name}: at these inputs it is 0, or no larger than "
            "its rounding noise"
        ) from None
    if verdict["verdict"] == "pass":
        return None
    first = verdict["first"]
    if isnan(float(first["expected"])) and not isnan(float(first["actual"])):
        raise CouldNotJudge(f"the formula gives NaN at {first['index']} of its {name}")
    # The next command would name files that are gone by then.
    return text.partition("\n\n")[0].partition("\n  next  ")[0].rstrip()


def failures_of(
    actual: Any,
    formula: Callable[..., Any],
    inputs: Sequence[Any],
    precision: str | None,
    numerics: Sequence[str],
) -> list[str]:
    """A report on each result that is wrong."""
    tape = FormulaTape()
    leaves = [one for one in tree_leaves(actual) if one is not None]
    given = [as_tensor(one) for one in leaves]
    due = _traced(tape, formula, inputs)
    if len(given) != len(due):
        return [f"there are {len(given)} results, where the formula gives {len(due)}"]
    names = ["result"] if len(due) == 1 else [f"result {index}" for index in range(len(due))]
    if mismatches := [*filter(None, map(_mismatch_of, names, given, due))]:
        return mismatches
    if not due or any(one.numel() == 0 for one in due):
        raise CouldNotJudge("the formula gives no values")
    given = [one.detach().cpu() for one in given]
    if precision in ("f16", "bf16"):
        for buffer in {*tape.stored, *(step.out.buffer for step in tape.steps)}:
            buffer.dtype = "engine" if buffer.dtype in ("f32", "f64") else buffer.dtype
    views = [tape.view(one) if one.ndim else tape.view(one).inserted(0, 1) for one in due]
    views = [follow_choice(tape, *pair) for pair in zip(views, given, strict=True)]
    options = [f"--numerics={word}" for word in (*_usual_numerics(leaves), *numerics)]
    with tempfile.TemporaryDirectory() as scratch:
        results = zip(names, given, views, strict=True)
        return _judge_each(Path(scratch), tape, list(results), precision, options)


def _judge_each(
    folder: Path,
    tape: FormulaTape,
    results: list[tuple[str, Any, View]],
    precision: str | None,
    options: list[str],
) -> list[str]:
    """Each result has rows of its own, and so its own graph."""
    graphs = [WholeGraph() for _ in results]
    for graph, (name, _, view) in zip(graphs, results, strict=True):
        graph.add({"site": name.replace(" ", "")}, view, row_axis=_row_axis_of(view.shape))
    write_weights(folder, tape.stored, [one for graph in graphs for one in graph.weights.tensors()])
    reports, refusals = [], []
    for graph, (name, given, view) in zip(graphs, results, strict=True):
        site = graph.nodes[0]["site"]
        write_graph(folder, graph.content(), {})
        _write_dump(folder / site, site, given, view, _row_axis_of(view.shape))
        own = FLOATS[given.dtype] if given.dtype in (torch.float16, torch.bfloat16) else "f32"
        try:
            reports.append(
                _report_on(
                    name, folder / site, folder, [f"--precision={precision or own}", *options]
                )
            )
        except CouldNotJudge as error:
            refusals.append(error)
    if refusals and not any(reports):
        raise refusals[0]
    return [report for report in reports if report]
