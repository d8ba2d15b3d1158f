"""Correct runs of hybrids, at lengths where a rare error has its chance."""

import json

import pytest

from tests.support.described import Described, describe, tiny, tiny_models
from tests.support.program import first, passes, place, refusal
from tests.support.transformers_runs import torch

TOKENS = 1218


def test_repeated_text_in_a_mamba_2_hybrid(tmp_path):
    """Its attention has no RoPE, and so equal keys. Its gated norm is in f32 only for a prompt."""
    folder = tiny_models.save("granitemoehybrid", tmp_path / "model")
    subject = Described(folder, tmp_path / "graph.json")
    subject.graph.write_text(json.dumps(describe(folder, TOKENS, False, False)))
    phrase = torch.randint(3, 256, (11,), generator=torch.Generator().manual_seed(3)).tolist()
    tokens, steps = (phrase * TOKENS)[:TOKENS], [TOKENS - 22, *[1] * 22]
    dump = subject.record(subject.load(), tokens=tokens, steps=steps)
    sites = passes("check", dump, *subject.options, "--layers", "0-1")["sites"]
    assert max(site["ratio"] or 0 for site in sites) < 0.6


def test_a_residual_in_f32_may_be_stored_in_16_bits(tmp_path):
    subject = tiny("mamba2", tmp_path)

    def stored_as(convert):
        model = subject.load()
        model.backbone.layers[1].register_forward_hook(lambda _, __, result: convert(result))
        return subject.record(model)

    passes("check", stored_as(lambda values: values.bfloat16().float()), *subject.options)
    # An error of that size is no rounding if it leaves more bits.
    finding = first("check", stored_as(lambda values: values * 1.002), *subject.options)
    assert place(finding) == (1, "layer_out")


def test_a_short_run_takes_a_shorter_graph_of_a_scan(tmp_path):
    subject = tiny("mamba2", tmp_path)
    graph = describe(subject.folder, 1024, True, False)
    assert [one["length"] for one in graph["shorter"]] == [131, 17]
    graph["nodes"][0]["op"] = "no such op"  # which only a run that takes the whole graph meets
    subject.graph.write_text(json.dumps(graph))
    model = subject.load()
    passes("check", subject.record(model, tokens=[*range(3, 43)], steps=[40]), *subject.options)
    longer = subject.record(model, tokens=[*range(3, 143)], steps=[140])
    assert "no such op" in refusal("check", longer, *subject.options)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])
def test_a_long_mask_is_recognised_as_a_short_one_is(kind, tmp_path):
    folder = tiny_models.save(kind, tmp_path / "model")

    def masks(tokens):
        nodes = describe(folder, tokens, True, False)["nodes"]
        return [(one.get("window"), one.get("chunk")) for one in nodes if one["op"] == "attention"]

    assert masks(40_000) == masks(64) != []
