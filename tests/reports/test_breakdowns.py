"""A wrong site's errors by sequence, expert and rank."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.program import judge, output, passes, record, refusal

SCHEMA = Path(__file__).parents[2] / "docs/verdict.schema.json"
ROWS = 6


@pytest.fixture
def dump(folder, tmp_path):
    """One step of one sequence."""
    trace = record(folder, tmp_path / "trace.h5", "--tokens", "1,2,3,4,5,6", "--steps", ROWS)
    output("export", trace, "-o", tmp_path / "dump")
    return tmp_path / "dump"


def spoil(file, rows):
    values = np.load(file)
    values[rows] *= 1.01
    np.save(file, values)


def as_batch(dump, sequences):
    """The same tokens again, in a step for each sequence."""
    for step, sequence in enumerate(sequences):
        if step > 0:
            shutil.copytree(dump / "step0", dump / f"step{step}")
        np.save(dump / f"step{step}" / "sequences.npy", np.full(ROWS, sequence, np.int32))
    return dump


def as_ranks(dump):
    """Two ranks, with a half each of layer 1's ffn_act, and copies of all else."""
    ranks = dump.with_name("ranks")
    for rank in range(2):
        file = shutil.copytree(dump, ranks / f"rank{rank}") / "step0/layers.1.ffn_act.npy"
        np.save(file, np.split(np.load(file), 2, axis=-1)[rank])
    return ranks


def breakdowns(verdict):
    """Of the first site that diverges: each group's wrong rows and rows."""
    site = next(site for site in verdict["sites"] if site["status"] == "diverges")
    found = site["detail"].get("breakdowns", [])
    for breakdown in found:
        assert max(group["ratio"] for group in breakdown["groups"]) == site["ratio"]
        assert all((one["ratio"] > 1) == (one["wrong_rows"] > 0) for one in breakdown["groups"])
    return {
        one["by"]: {group["id"]: (group["wrong_rows"], group["rows"]) for group in one["groups"]}
        for one in found
    }


def stored(verdict, tmp_path):
    (tmp_path / "verdict.json").write_text(json.dumps(verdict))
    return tmp_path / "verdict.json"


def test_by_sequence(dump, visit, ticks, tmp_path):
    spoil(as_batch(dump, [0, 7, 3]) / "step1/layers.1.ffn_act.npy", [2, 4])
    verdict = judge("check", dump)
    assert breakdowns(verdict) == {"sequence": {0: (0, 6), 3: (0, 6), 7: (2, 6)}}
    pytest.importorskip("jsonschema").validate(verdict, json.loads(SCHEMA.read_text()))
    for command in (("check", dump), ("report", stored(verdict, tmp_path))):
        find = visit(*command)
        lines = [line.text.split()[:4] for line in find('[data-by="sequence"] tbody tr')]
        assert [" ".join(line) for line in lines] == ["0 0 of 6", "3 0 of 6", "7 2 of 6"]
        assert [label for label, _ in ticks("sequence")] == ["0", "7", "3"]
        assert find(".readout")[0].text.startswith("sequence 7, position ")
        assert find(".worst td")[0].text == "7"


def test_many_sequences_get_a_chart(dump, visit):
    spoil(as_batch(dump, range(20)) / "step13/layers.1.ffn_act.npy", [0, 1, 2])
    find = visit("check", dump)
    heights = [column.rect["height"] for column in find(".columns span")]
    assert (len(heights), np.argmax(heights)) == (20, 13)
    assert find(".breakdown .readout")[0].text.startswith("sequence 13: 3 of 6 rows wrong")
    assert find(".groups td")[0].text == "13"


def test_one_sequence_or_a_pass_has_none(dump, tmp_path):
    alone = shutil.copytree(dump, tmp_path / "alone")
    spoil(alone / "step0/layers.1.ffn_act.npy", [2])
    assert breakdowns(judge("check", alone)) == {}
    passes("check", as_batch(dump, [0, 1]), "--html", tmp_path / "pass.html")
    assert '"breakdowns":' not in (tmp_path / "pass.html").read_text()


@pytest.mark.parametrize("site", ["ffn_act", "layer_out"], ids=["share", "copy"])
def test_by_rank(dump, site):
    ranks = as_ranks(dump)
    spoil(ranks / f"rank1/step0/layers.1.{site}.npy", [1, 2, 5])
    assert breakdowns(judge("check", ranks)) == {"rank": {0: (0, 6), 1: (3, 6)}}


def test_a_row_that_is_wrong_in_two_shares_counts_for_both(dump):
    ranks = as_ranks(dump)
    spoil(ranks / "rank0/step0/layers.1.ffn_act.npy", [1])
    spoil(ranks / "rank1/step0/layers.1.ffn_act.npy", [1, 2])
    assert breakdowns(judge("check", ranks)) == {"rank": {0: (1, 6), 1: (2, 6)}}


def test_by_part_of_a_sum(dump, folder):
    weights = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    down = weights["model.layers.1.mlp.down_proj.weight"].double().numpy()
    ranks = as_ranks(dump)
    for rank, share in enumerate(np.split(down, 2, axis=1)):
        step = ranks / f"rank{rank}/step0"
        part = np.load(step / "layers.1.ffn_act.npy") @ share.T
        np.save(step / "layers.1.ffn_down.partial.npy", part.astype(np.float32))
    spoil(ranks / "rank0/step0/layers.1.ffn_down.partial.npy", [3])
    assert breakdowns(judge("check", ranks)) == {"part": {0: (1, 6), 1: (0, 6)}}


def test_by_expert(tmp_path):
    from tests.support.described import tiny

    qwen = tiny("qwen3_moe", tmp_path)
    model = qwen.load("f32")
    mlp, chosen = model.model.layers[2].mlp, []
    mlp.experts.down_proj.data[5] *= 1.15
    mlp.gate.register_forward_hook(lambda *call: chosen.extend(call[2][2].tolist()))
    verdict = judge("check", qwen.record(model), *qwen.options)
    rows = chosen[-verdict["run"]["rows"] :]  # the model is probed before it is recorded
    assert breakdowns(verdict)["expert"] == {
        expert: (sum(expert in row and 5 in row for row in rows), sum(expert in r for r in rows))
        for expert in np.unique(rows)
    }


def test_a_stored_breakdown_is_text_and_is_checked(visit, tmp_path):
    verdict = judge("verify", "--inject", "head-tied")
    group = {"id": 0, "rows": 4, "wrong_rows": 1, "ratio": 2}
    verdict["sites"][-1]["detail"]["breakdowns"] = [{"by": "</script><img>", "groups": [group]}]
    find = visit("report", stored(verdict, tmp_path))
    assert (find(".breakdown .caption")[0].text, find("img")) == ("By </script><img>", [])
    group["rows"] = 0
    assert "counts of rows" in refusal("report", stored(verdict, tmp_path))
