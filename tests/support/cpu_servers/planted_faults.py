"""Lets a test switch a fault on in a running server, by naming it in the file $PLANTED_FAULT.

ffn LAYER FACTOR     scales that layer's last matrix, on the last rank
values LAYER FACTOR  scales the values that it caches
sampler              turns the logits round once the model has given them
"""

import os
from functools import wraps
from pathlib import Path

import torch

_originals = []  # of the weights that are changed: a view, and its values
_planted = []


def _rows_to_scale(model, kind, layer):
    ending = f"layers.{layer}." + ("mlp.down_proj" if kind == "ffn" else "self_attn.qkv_proj")
    module = next(one for path, one in model.named_modules() if path.endswith(ending))
    return module.weight.data[0 if kind == "ffn" else -module.output_partition_sizes[-1] :]


def _follow_the_file(model):
    wanted = Path(os.environ["PLANTED_FAULT"]).read_text().split()
    if wanted == _planted:
        return
    _planted[:] = wanted
    while _originals:
        view, values = _originals.pop()
        view.copy_(values)
    if len(wanted) == 3 and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        view = _rows_to_scale(model, *wanted[:2])
        _originals.append((view, view.clone()))
        view.copy_(view.float() * float(wanted[2]))


def _before(owner, name, act):
    method = getattr(owner, name)

    @wraps(method)
    def changed(*arguments, **named):
        with torch.inference_mode():
            act(*arguments)
        return method(*arguments, **named)

    setattr(owner, name, changed)


def _turn_round(logits):
    if _planted == ["sampler"]:
        logits.neg_()


def in_vllm():
    if "PLANTED_FAULT" in os.environ:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        _before(GPUModelRunner, "add_requests", lambda runner, _: _follow_the_file(runner.model))
        _before(Sampler, "__call__", lambda _, logits, _batch: _turn_round(logits))


def in_sglang():
    if "PLANTED_FAULT" in os.environ:
        from sglang.srt.model_executor.model_runner import ModelRunner

        _before(ModelRunner, "forward", lambda runner, *_: _follow_the_file(runner.model))
        _before(
            ModelRunner, "sample", lambda _, output, _batch: _turn_round(output.next_token_logits)
        )
