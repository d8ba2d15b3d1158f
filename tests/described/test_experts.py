"""Faults in a mixture of experts, planted by patching transformers."""

import numpy as np
import pytest

from tests.support.described import tiny
from tests.support.dumps import edit_meta
from tests.support.program import first, judge, passes, run
from tests.support.transformers_runs import torch

LAYER = 2
SITES = {"every module": (), "layer outputs": ("--sites", "embed,layer_out,logits")}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny("deepseek_v3", tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny("qwen3_moe", tmp_path_factory.mktemp("qwen"), norm_topk_prob=False)


def setting(name, change):
    return lambda mlp: setattr(mlp.gate, name, change(getattr(mlp.gate, name)))


def drop_shared(mlp):
    mlp.shared_experts.forward = torch.zeros_like
    return [name for name, _ in mlp.shared_experts.named_modules(prefix="mlp.shared_experts")]


def weigh_with_bias(mlp):
    gate, right = mlp.gate, mlp.gate.forward

    def forward(x):
        logits, _, chosen = right(x)
        weights = (logits.sigmoid() + gate.e_score_correction_bias).gather(1, chosen)
        return logits, weights / weights.sum(-1, True) * gate.routed_scaling_factor, chosen

    gate.forward = forward


FAULTS = [
    ("deepseek", "routed-scale", setting("routed_scaling_factor", lambda _: 1.0), "missing"),
    ("deepseek", "routed-scale", setting("routed_scaling_factor", lambda x: x * x), "twice"),
    ("deepseek", "topk-unnormalised", setting("norm_topk_prob", lambda _: False), ""),
    ("qwen", "topk-normalised", setting("norm_topk_prob", lambda _: True), ""),
    ("deepseek", "router-bias-in-weights", weigh_with_bias, ""),
    ("deepseek", "shared-expert-dropped", drop_shared, ""),
]


@pytest.mark.parametrize("sites", SITES)
@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(("name", "cause", "plant", "says"), FAULTS)
def test_a_common_fault_is_named(request, name, cause, plant, says, precision, sites):
    subject = request.getfixturevalue(name)
    model = subject.load(precision)
    never_run = plant(model.model.layers[LAYER].mlp) or ()
    dump = subject.record(model, skip=never_run)
    finding = first("check", dump, *subject.options, *SITES[sites])
    assert (finding["layer"], finding["cause"]) == (LAYER, cause)
    assert says in finding["diagnosis"]["summary"] + finding["diagnosis"]["evidence"]


@pytest.mark.parametrize("sites", SITES)
@pytest.mark.parametrize("expert", [0, 5])  # each serves some of the rows
def test_a_finding_names_the_wrong_expert(qwen, expert, sites):
    model = qwen.load("f32")
    model.model.layers[LAYER].mlp.experts.down_proj.data[expert] *= 1.15
    arguments = "check", qwen.record(model), *qwen.options, *SITES[sites]
    finding = first(*arguments)
    assert (finding["layer"], finding["experts"]) == (LAYER, [expert])
    assert f"expert {expert}" in run(*arguments).stdout.splitlines()[0]


def choose_third_best(gate, widest_gap):
    """In place of the second best, where their logits are that near. Returns the rows' count."""
    right, changed = gate.forward, []

    def forward(x):
        logits = right(x)[0]
        best = logits.float().topk(3)
        is_near = best.values[:, 1] - best.values[:, 2] <= widest_gap
        chosen = best.indices[:, :2].clone()
        chosen[is_near, 1] = best.indices[is_near, 2]
        changed.extend(is_near.tolist())
        return logits, logits.float().softmax(-1).gather(1, chosen).to(x.dtype), chosen

    gate.forward = forward
    return changed


@pytest.mark.parametrize("sites", SITES)
def test_a_near_tie_may_fall_either_way(qwen, sites):
    model = qwen.load()
    changed = [choose_third_best(layer.mlp.gate, 0.01) for layer in model.model.layers]
    passes("check", qwen.record(model), *qwen.options, *SITES[sites])
    assert np.sum([np.sum(rows) for rows in changed]) > 0


def test_a_wrong_choice_is_a_finding_of_its_own(qwen):
    model = qwen.load()
    choose_third_best(model.model.layers[LAYER].mlp.gate, np.inf)
    dump = qwen.record(model)
    finding = first("check", dump, *qwen.options)
    assert (finding["layer"], finding["choice"]) == (LAYER, True)
    assert finding["experts"] == [finding["actual"]]
    assert first("check", dump, *qwen.options, *SITES["layer outputs"])["layer"] == LAYER


def test_the_order_of_the_chosen_experts_is_free(qwen):
    model = qwen.load()
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(
            lambda *call: (call[2][0], *(x.flip(1) for x in call[2][1:]))
        )
    passes("check", qwen.record(model), *qwen.options)


def test_a_cached_token_may_have_had_other_experts(tmp_path):
    subject = tiny("mixtral", tmp_path)
    dump = subject.record(subject.load("f32"), steps=[12, 20])
    for file in [*dump.glob("step0/*"), dump / "seal.json"]:
        if file.stem != "tokens":
            file.unlink()
    edit_meta(dump, unrecorded_steps=[0], sealed=False)

    def judged(layer, errors):
        """With that attention's first rows too large."""
        file = dump / "step1" / f"layers.{layer}.self_attn.o_proj.in.npy"
        right = np.load(file)
        np.save(file, right * (1 + np.pad(errors, (0, 20 - len(errors))))[:, None])
        sites = ",".join(f"self_attn.{one}" for one in ("q_proj", "k_proj", "v_proj", "o_proj.in"))
        verdict = judge("check", dump, *subject.options, "--sites", sites, "--layers", layer)
        np.save(file, right)
        return verdict

    def twice_the_limit(layer, row):
        return 0.02 / judged(layer, [0] * row + [0.01])["first"]["ratio"]

    errors = [twice_the_limit(1, row) for row in (0, 1)]
    verdict = judged(1, errors[:1])
    assert verdict["verdict"] == "pass"
    assert "whose experts are not known" in str(verdict["coverage"]["trusted"])
    assert judged(1, errors)["verdict"] == "diverged"
    assert judged(0, [twice_the_limit(0, 0)])["verdict"] == "diverged"  # no router comes before it
