"""Faults that are on no list, in graphs that come from transformers."""

import pytest

from tests.support.described import tiny
from tests.support.program import first

torch = pytest.importorskip("torch")

from scripts.mutating import runs  # noqa: E402

import lockstep  # noqa: E402  isort: skip


def found_in(described, model, tmp_path):
    with lockstep.record(model, tmp_path / "dump") as dump:
        runs.logits_of(model)
    return first("check", dump, *described.options)


@pytest.mark.parametrize(
    ("kind", "module", "state"),
    [("mamba2", "mixer", "recurrent_states"), ("lfm2", "conv", "conv_states")],
)
def test_a_state_that_is_reset_in_decode(tmp_path, kind, module, state):
    def reset(_module, inputs, named):
        cache = next(one for one in (*inputs, *named.values()) if hasattr(one, "layers"))
        if next(one for one in (*inputs, *named.values()) if torch.is_tensor(one)).shape[1] == 1:
            getattr(cache.layers[0], state)[0].zero_()

    described = tiny(kind, tmp_path)
    model = described.load()
    getattr(model.base_model.layers[0], module).register_forward_pre_hook(reset, with_kwargs=True)
    found = found_in(described, model, tmp_path)
    assert (found["layer"], found["cause"]) == (0, "wrong-keys")
    assert "is reset before each step from position 28 on" in found["diagnosis"]["summary"]


def test_a_step_inside_a_module(tmp_path):
    described = tiny("olmo2", tmp_path)
    model = described.load()
    norm = model.model.layers[1].post_attention_layernorm
    norm.forward = lambda x: norm.weight * x * (x[..., :32].square().mean(-1, True) + 1e-5).rsqrt()
    found = found_in(described, model, tmp_path)
    assert (found["layer"], found["cause"]) == (1, "partial-sum")
    assert "only terms 0-31 of the 64" in found["diagnosis"]["summary"]


def test_the_matrix_of_another_expert(tmp_path):
    described = tiny("mixtral", tmp_path)
    model = runs.load(described.folder)
    matrices = model.model.layers[2].mlp.experts.down_proj.data
    matrices[3] = matrices[5]
    found = found_in(described, model, tmp_path)
    assert (found["layer"], found["cause"]) == (2, "wrong-weight")
    assert "the matrix of expert 5 for expert 3" in found["diagnosis"]["summary"]
