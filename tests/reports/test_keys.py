"""The keys that were meant and read, from a stored verdict."""

import json
from pathlib import Path

import pytest

from tests.support.program import judge, refusal

SCHEMA = Path(__file__).parents[2] / "docs/verdict.schema.json"


def keys(first, last, sequence=1, layer=None, zeroed=False):
    return {"sequence": sequence, "first": first, "last": last, "layer": layer, "zeroed": zeroed}


def row(position, *read, meant=None):
    meant = meant or [keys(0, position)]
    return {"sequence": 1, "position": position, "meant": meant, "read": list(read)}


ROWS = [
    row(4, keys(0, 4)),
    row(5, keys(0, 4)),
    row(6, keys(0, 1, zeroed=True), keys(2, 6)),
    row(7, keys(0, 8)),
    row(8, keys(0, 3, sequence=0), keys(4, 8)),
    row(9, keys(0, 8), keys(9, 9, layer=0)),
    row(10, keys(0, 10), keys(3, 3)),
    row(11, keys(0, 11), keys(0, 1, sequence=2)),
    row(12, keys(0, 3, sequence=0), keys(4, 12), meant=[keys(0, 3, sequence=0), keys(4, 12)]),
]


@pytest.fixture
def stored(tmp_path):
    def with_keys(rows):
        verdict = judge("verify", "--inject", "mask-missing@1")
        verdict["findings"][0]["cause"] = "wrong-keys"
        verdict["findings"][0]["diagnosis"]["keys"] = rows
        (tmp_path / "verdict.json").write_text(json.dumps(verdict))
        return tmp_path / "verdict.json"

    return with_keys


def wrong_marks(find, side):
    """By row: the kind, first and last position of each mark that is not right."""
    return [
        [
            (kind, *(int(stretch.get_attribute(end)) for end in ("data-first", "data-last")))
            for stretch in line.find_elements("css selector", ".stretch")
            for mark in stretch.find_elements("css selector", ".key")
            if (kind := mark.get_attribute("data-kind")) != "right"
        ]
        for line in find(f'[data-side="{side}"] .line')
    ]


def test_the_json_keeps_them_and_does_not_need_them(stored):
    verdict = judge("report", stored(ROWS))
    assert verdict["first"]["diagnosis"]["keys"] == ROWS
    assert "keys" not in verdict["findings"][-1]["diagnosis"]
    assert "ends before it starts" in refusal("report", stored([row(3, keys(2, 1))]))
    pytest.importorskip("jsonschema").validate(verdict, json.loads(SCHEMA.read_text()))


def test_each_kind_of_wrong_key_is_marked(stored, visit):
    find = visit("report", stored(ROWS))
    assert list(zip(wrong_marks(find, "meant"), wrong_marks(find, "read"), strict=True)) == [
        ([], []),
        ([("missing", 5, 5)], []),
        ([("missing", 0, 1)], [("zeroed", 0, 1)]),
        ([], [("position", 8, 8)]),
        ([("missing", 0, 3)], [("sequence", 0, 3)]),
        ([("missing", 9, 9)], [("layer", 9, 9)]),
        ([], [("repeated", 3, 3)]),
        ([], [("sequence", 0, 1)]),
        ([], []),  # a shared prefix is meant
    ]
    assert [mark.text for mark in find(".legend .key")] == ["", *"–0PSLR"]
    assert find(".keys .readout")[0].text == "sequence 1, position 5: meant 0-5; read 0-4"
    find(".keys .cells")[0].send_keys(pytest.importorskip("selenium.webdriver").Keys.DOWN * 3)
    assert find(".keys .readout")[0].text.endswith("read 0-3 of sequence 0, 4-8")
    find('[data-site="logits"]')[0].click()
    assert find(".keys") == []


def test_they_are_shown_at_the_copy_of_a_rank(stored, visit):
    file = stored(ROWS)
    verdict = json.loads(file.read_text())
    verdict["findings"][0]["rank"] = 1
    next(site for site in verdict["sites"] if site["status"] == "diverges")["site"] += ".rank1"
    file.write_text(json.dumps(verdict))
    find = visit("report", file)
    assert ".rank1" in find(".detail h2")[0].text
    assert len(find('[data-side="read"] .line')) == len(ROWS)


def test_one_key_in_a_long_context_can_be_seen(stored, visit, ticks):
    find = visit("report", stored([row(end, keys(1, end)) for end in range(100_000, 100_008)]))
    assert wrong_marks(find, "meant") == [[("missing", 0, 0)]] * 8
    assert find('.key-rows [data-kind="missing"]')[0].rect["width"] >= 5
    assert {"0", "100001"} <= {label for label, _ in ticks("position of the key")}
