"""The writer gives each request the rows that the server's cache gave it."""

import json
import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from lockstep.dump import Dump  # noqa: E402
from lockstep.serving.passes import Asked, ForwardPass, Share  # noqa: E402
from lockstep.serving.recording import Options, Recording  # noqa: E402
from lockstep.serving.writer import Writer  # noqa: E402


def histories_in(dump):
    """For each recorded row: the ids up to it, and their values, or None where none is recorded."""
    sequences, found = {}, []
    for step in sorted(dump.glob("step*"), key=lambda step: int(step.name[4:])):
        files = {file.stem: np.load(file).tolist() for file in step.glob("*.npy")}
        sequences |= {new: sequences[old][:kept] for new, old, kept in files.get("fork", [])}
        for row, token in enumerate(files["tokens"]):
            own = sequences.setdefault(files["sequences"][row] if "sequences" in files else 0, [])
            own.append((token, files["x"][row][0] if "x" in files else None))
            found += [list(own)] if "x" in files else []
    return found


@pytest.mark.parametrize("seed", range(30))
def test_a_history_has_no_row_that_the_cache_did_not_hold(seed, tmp_path):
    """Prompts of two ids often start alike. Every computed row has a value of its own, and each
    cached token is taken from any slot that has its ids, as no real cache is more wilful."""
    chance, writer = random.Random(seed), Writer(Dump(tmp_path, None, ()))
    slots_of, value_in, due = {}, [], {}  # by ids, by slot, and by a row's value
    for step in range(6):
        one = ForwardPass([], [], overwritten=[])
        values = []
        for request in (f"{step}.{index}" for index in range(3)):
            ids = tuple(chance.choices((5, 6), k=chance.randint(1, 6)))
            slots = []
            while len(slots) < len(ids) - 1 and chance.random() < 0.9:
                if not (holders := slots_of.get(ids[: len(slots) + 1])):
                    break
                slots.append(chance.choice(holders))
            share = Share(request, [], len(slots), prefill=len(ids), chosen=[5])
            for position in range(len(slots), len(ids)):
                share.rows.append(len(values))
                slots.append(len(value_in))
                slots_of.setdefault(ids[: position + 1], []).append(slots[-1])
                value_in.append(float(len(value_in)))
                values.append([value_in[-1]])
                one.tokens.append(ids[position])
                one.positions.append(position)
                due[value_in[-1]] = ids[: position + 1], [value_in[slot] for slot in slots]
            if step > 0 and chance.random() < 0.8:
                share.slots = np.array(slots)
                writer.admit(request, Asked(list(ids), {}))
                one.shares.append(share)
        one.tokens, one.positions = np.array(one.tokens), np.array(one.positions)
        one.rows, one.tensors = np.arange(len(values)), {"x": np.array(values)}
        writer.write(one)
    writer.finish()

    histories = histories_in(tmp_path)
    assert len(histories) >= len(writer.followed) > 0
    for history in histories:
        ids, values = due[history[-1][1]]
        assert tuple(token for token, _ in history) == ids
        assert all(own in (None, value) for (_, own), value in zip(history, values, strict=True))


def write(writer, tokens, values, *shares):
    one = ForwardPass(np.array(tokens), np.zeros(len(tokens), int), list(shares))
    one.rows, one.tensors = np.arange(len(tokens)), {"x": np.array(values, float)[:, None]}
    writer.write(one)


@pytest.mark.parametrize(
    ("twin", "read"), [(1, [1, 3, 4]), (1.01, [1, None, 4])], ids=["equal", "rounded otherwise"]
)
def test_a_running_request_is_given_the_prefix_of_another(tmp_path, twin, read):
    """As SGLang's radix tree does with two that computed it side by side."""
    writer = Writer(Dump(tmp_path, None, ()))
    writer.admit("a", Asked([5, 6], {}))
    writer.admit("b", Asked([5, 7], {}))
    a, b = (
        Share("a", [0, 1], 0, np.array([0, 1]), [8], 2),
        Share("b", [2, 3], 0, np.array([2, 3]), [9], 2),
    )
    write(writer, [5, 6, 5, 7], [1, 2, twin, 3], a, b)
    write(writer, [9], [4], Share("b", [0], 2, np.array([0, 3, 4]), [9]))
    assert histories_in(tmp_path)[-1] == list(zip([5, 7, 9], read, strict=True))


def test_a_cached_row_of_another_id_is_not_taken_for_the_prompt(tmp_path):
    """As after a collision of hashes. Its keys must then be held to the ids that were asked for."""
    writer = Writer(Dump(tmp_path, None, ()))
    writer.admit("a", Asked([5, 6], {}))
    writer.admit("b", Asked([5, 7, 8], {}))
    write(writer, [5, 6], [1, 2], Share("a", [0, 1], 0, np.array([0, 1]), [9], 2))
    write(writer, [8], [3], Share("b", [0], 2, np.array([0, 1, 2]), [9], 3))
    assert histories_in(tmp_path)[-1] == [(5, 1), (7, None), (8, 3)]


class Odd(torch.nn.Module):
    def __init__(self, result):
        super().__init__()
        self.forward = lambda x: result(x)


def test_an_unknown_tensor_reaches_neither_the_server_nor_a_pass(tmp_path):
    """No values can be read from the second one."""
    model = torch.nn.Sequential(Odd(lambda x: x.T), Odd(lambda x: x.T.to("meta")))
    recording = Recording(Dump(tmp_path, None, ()), Options())
    recording.tap(model)
    recording.admit("a", lambda: Asked([5, 6], {}))
    recording.begin(torch.tensor([5, 6]), torch.arange(2), {"a": range(2)}, None)
    assert model(torch.ones(2, 3)).shape == (2, 3)
    assert "meta tensor" in recording.stop()["error"]
    assert "meta tensor" in (tmp_path / "UNFINISHED").read_text()
    assert "sealed" not in json.loads((tmp_path / "meta.json").read_text())
