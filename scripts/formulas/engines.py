"""Runs a case's right kernels. Each of these raises if its software cannot run the case."""

import io
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from scripts.formulas.case import Case, Kernel


def _compiled(formula: Kernel, *inputs: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(formula, fullgraph=True)(*inputs)


def _in_onnx_runtime(formula: Kernel, *inputs: Any) -> Any:
    import onnxruntime

    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = lambda *given: formula(*given)
    names = [f"input{index}" for index in range(len(inputs))]
    torch._C._jit_set_onnx_log_output_stream("stderr")  # for a graph that it cannot export
    torch.onnx.export(module, inputs, file, input_names=names, dynamo=False)
    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    return session.run(
        None, {one.name: inputs[names.index(one.name)].numpy() for one in session.get_inputs()}
    )


def _in_mlx(kernel: Kernel, *inputs: Any) -> Any:
    import mlx.core as mx

    def as_mlx(x: Any) -> Any:
        is_bf16 = x.dtype == torch.bfloat16
        return mx.array(x.float().numpy()).astype(mx.bfloat16) if is_bf16 else mx.array(x.numpy())

    result = kernel(mx, *map(as_mlx, inputs))
    mx.eval(tree_leaves(result))
    return result


def _in_triton(name: str, *inputs: Any) -> Any:
    return getattr(import_module("scripts.formulas.triton_kernels"), name)(*inputs)


def right_kernels(case: Case) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, tuple[Any, Any]] = {
        "PyTorch": (lambda kernel, *inputs: kernel(*inputs), case.formula),
        "fused op": (lambda kernel, *inputs: kernel(*inputs), case.fused),
        "torch.compile": (_compiled, case.formula),
        "ONNX Runtime": (_in_onnx_runtime, case.formula),
        "MLX": (_in_mlx, case.mlx),
        "Triton": (_in_triton, case.triton),
    }
    return {name: partial(run, own) for name, (run, own) in kernels.items() if own is not None}
