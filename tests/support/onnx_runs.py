"""Exports and records ONNX models. Importing it skips a test module without ONNX Runtime."""

import numpy as np
import pytest

from tests.support.transformers_runs import TOKENS, lockstep, torch, transformers

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class WithPast(torch.nn.Module):
    """As exporters lay a model out: the cache goes in and comes out as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        positions = torch.arange(ids.shape[1]) + past[0].shape[2]
        is_hidden = torch.arange(ids.shape[1] + past[0].shape[2]) > positions[:, None]
        mask = is_hidden.float()[None, None] * -1e30
        logits = self.model(ids, mask, positions[None], cache).logits
        return logits, *(one for layer in cache.layers for one in (layer.keys, layer.values))


def export(model, file, lines=1):
    config = model.config
    past = [f"past.{index}" for index in range(2 * config.num_hidden_layers)]
    example = torch.zeros(lines, config.num_key_value_heads, 3, config.head_dim)
    torch.onnx.export(
        WithPast(model),
        (torch.tensor([TOKENS[:5]] * lines), *(example.clone() for _ in past)),
        file,
        input_names=["input_ids", *past],
        output_names=["logits"],
        dynamic_axes={"input_ids": {1: "rows"}} | {name: {2: "past"} for name in past},
        dynamo=False,
    )
    return onnxruntime.InferenceSession(file)


def recorded(session, dump, source):
    names = [one.name for one in session.get_inputs()]
    lines, heads, _, width = session.get_inputs()[1].shape
    past = [np.zeros((lines, heads, 0, width), np.float32)] * (len(names) - 1)
    with lockstep.record(session, dump, source=source):
        for ids in (TOKENS[:13], TOKENS[13:21], TOKENS[21:22]):
            _, *past = session.run(
                None, dict(zip(names, [np.add.outer(range(lines), ids), *past], strict=True))
            )
    return dump
