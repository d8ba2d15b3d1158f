import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.mishaps import assert_no_mishap_misleads
from tests.support.program import first, judge, make_model, output, passes, place, refusal


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The dumps of a real two-process run, by fault."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("ranks")
    model = make_model(folder / "model", "--biases", "--layers", 3)
    command = [sys.executable, "-m", "tests.support.tensor_parallel", model, folder]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
    }
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    return folder


@pytest.fixture
def dump(runs, tmp_path):
    return shutil.copytree(runs / "none", tmp_path / "dump")


def test_tensor_parallel_passes_with_its_parts_judged(dump, tmp_path):
    verdict = passes("check", dump)
    judged = {place(site) for site in verdict["sites"] if site["status"] == "agrees"}
    assert {(2, "o_proj.partial.rank0"), (2, "ffn_down.partial.rank1"), (2, "attn_probs")} < judged
    output("export", dump, "-o", tmp_path / "trace.h5")
    assert passes("check", tmp_path / "trace.h5")["coverage"] == verdict["coverage"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("all-reduce-dropped", ("ffn_down", 0, False, "partial-sum")),
        ("bias-doubled", ("ffn_down", 1, True, None)),
        ("shards-exchanged", ("ffn_up", None, False, "permuted")),
    ],
)
def test_a_fault_is_placed(runs, fault, expected):
    finding = first("check", runs / fault)
    rank = None if expected[1] is None else finding["rank"]  # then both are wrong
    assert (finding["layer"], finding["site"], rank, finding["partial"], finding["cause"]) == (
        1,
        *expected,
    )


@pytest.mark.parametrize("site", ["ffn_act", "k_rope", "layer_out", "o_proj.partial"])
def test_a_finding_names_the_rank_of_a_share_a_copy_or_a_part(dump, site):
    file = dump / "rank1" / "step1" / f"layers.2.{site}.npy"
    np.save(file, np.load(file) * 1.01)
    finding = first("check", dump)
    assert (place(finding), finding["rank"]) == ((2, site.removesuffix(".partial")), 1)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("rank0", "rank 0 is missing"),
        ("rank1", "a rank may be missing"),
        ("rank1/step2", "rank 1 lacks step 2"),
        ("rank0/step1", "rank 0 lacks step 1"),
    ],
)
def test_a_missing_rank_or_step_is_refused(dump, lost, message):
    shutil.rmtree(dump / lost)
    assert message in refusal("check", dump)


def split_into_ranks(dump, target, ranks, share):
    """share(rank, name, values) is what a rank holds of a site, or None."""
    for rank in range(ranks):
        own = shutil.copytree(dump, target / f"rank{rank}")
        for file in own.glob("step*/*.npy"):
            if np.load(file).dtype.kind == "f":
                held = share(rank, file.stem, np.load(file))
                np.save(file, held) if held is not None else file.unlink()
    return target


@pytest.fixture
def whole(actual, tmp_path):
    output("export", actual, "-o", tmp_path / "whole")
    return tmp_path / "whole"


def test_a_pipeline(whole, tmp_path):
    def stage(rank, name, values):
        layer = int(name.split(".")[1]) if name.startswith("layers") else 3 * (name != "embed")
        return values if layer // 2 == rank else None

    dump = split_into_ranks(whole, tmp_path / "ranks", 2, stage)
    assert passes("check", dump)["coverage"] == passes("check", whole)["coverage"]
    shutil.rmtree(dump / "rank1")
    assert "rank 1 may be missing" in refusal("check", dump)


def test_more_ranks_than_kv_heads(whole, tmp_path):
    def heads(rank, name, values):
        return values[:, [rank * values.shape[1] // 8]] if values.ndim == 3 else values

    dump = split_into_ranks(whole, tmp_path / "ranks", 8, heads)
    passes("check", dump)
    file = dump / "rank5" / "step0" / "layers.1.v_proj.npy"
    np.save(file, -np.load(file))
    finding = first("check", dump)
    assert (place(finding), finding["rank"]) == ((1, "v_proj"), 5)


def test_experts_in_parallel(tmp_path):
    described = pytest.importorskip("tests.support.described")
    subject = described.tiny("mixtral", tmp_path)
    model, parts = subject.load("f32"), [[], []]
    experts = model.model.layers[1].mlp.experts

    def keep_parts(_, given):
        x, chosen, weights = given
        for rank, own in enumerate(parts):
            is_own = chosen * 2 // experts.num_experts == rank
            own.append(experts.forward(x, chosen, weights * is_own).detach().numpy())

    experts.register_forward_pre_hook(keep_parts)
    dump = split_into_ranks(subject.record(model), tmp_path / "ranks", 2, lambda _, __, x: x)

    def write(order):
        for rank, own in enumerate(order):
            for step, values in enumerate(own[-len([*dump.glob("rank0/step*")]) :]):
                np.save(dump / f"rank{rank}/step{step}/layers.1.mlp.experts.partial.npy", values)
        return dump

    passes("check", write(parts), *subject.options)
    finding = first("check", write([parts[0], parts[0]]), *subject.options)
    assert (place(finding), finding["rank"], finding["partial"]) == ((1, "mlp.experts"), 1, True)


def test_no_mishap_misleads(runs, tmp_path):
    wrong = runs / "all-reduce-dropped"
    assert_no_mishap_misleads(runs / "none", wrong, tmp_path, random.Random(0), 60)


def test_a_rank_of_another_run_is_not_blamed(runs, dump):
    """Both runs are fed the same prompt, but not the same ids after it."""
    shutil.rmtree(dump / "rank1")
    shutil.copytree(runs / "bias-doubled" / "rank1", dump / "rank1")
    for step in dump.glob("rank*/step[1-9]"):
        shutil.rmtree(step)
    verdict = judge("check", dump)
    assert (verdict["verdict"], verdict["first"]["cause"]) == ("diverged", None)
    assert "rank1, which is of another run" in verdict["warnings"][0]
