"""Things that happen to a dump folder, or to the verdicts of shards, after they were written."""

import json
import shutil

import numpy as np

from tests.support.program import judge

KINDS = ("drop", "empty", "zero", "repeat", "swap")


def _zero(path):
    if path.suffix == ".npy":
        np.save(path, np.zeros_like(np.load(path)))
    else:
        path.write_bytes(bytes(path.stat().st_size))


def _replace(path, source):
    _remove(path)
    if source.exists():
        (shutil.copytree if source.is_dir() else shutil.copy)(source, path)


def _remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _befall_path(kind, path, counterpart, draw):
    files = sorted(one for one in path.rglob("*") if one.is_file()) if path.is_dir() else [path]
    if kind == "drop":
        _remove(path)
    elif kind == "swap":
        _replace(path, counterpart)
    elif kind == "repeat" and path.is_dir():
        _replace(path.with_name(f"{path.name[:4]}{int(path.name[4:]) + 1}"), path)
    elif kind == "repeat":
        siblings = sorted({*path.parent.glob(f"*{path.suffix}")} - {path})
        shutil.copy(path, draw.choice(siblings or [path.with_stem("copy")]))
    for file in files if kind in ("empty", "zero") else ():
        file.write_bytes(b"") if kind == "empty" else _zero(file)


def _befall_key(kind, file, counterpart, draw):
    own, other = json.loads(file.read_text()), json.loads(counterpart.read_text())
    key = draw.choice(sorted(own))
    value = own.pop(key)
    if kind != "drop":
        instead = {"empty": type(value)(), "zero": 0, "repeat": [value, value]}
        own[key] = instead.get(kind, other.get(key))
    file.write_text(json.dumps(own))
    return key


def befall(folder, other_run, draw):
    """One mishap, to a file, a step, a rank or a key. Returns it in words."""
    paths = sorted(folder.rglob("*"))
    tensors = [one for one in paths if one.name.startswith(("layers.", "embed", "final"))]
    with_keys = [one for one in paths if one.suffix == ".json"]
    groups = [tensors, [one for one in paths if one.is_dir()], with_keys, with_keys]
    groups += [[one for one in paths if one.is_file() and one not in tensors]] * 2
    kind, group = draw.choice(KINDS), draw.choice([one for one in groups if one])
    name = draw.choice(group).relative_to(folder)
    if group is with_keys:
        return f"{kind} key {_befall_key(kind, folder / name, other_run / name, draw)} of {name}"
    _befall_path(kind, folder / name, other_run / name, draw)
    return f"{kind} {name}"


def assert_no_mishap_misleads(
    right, wrong, scratch, draw, trials, command=lambda dump: ("check", dump)
):
    """A wrong run never gets a plain pass, nor a right one a cause."""
    assert judge(*command(right))["verdict"] == "pass"
    assert judge(*command(wrong))["verdict"] == "diverged"
    for trial in range(trials):
        own, other = (right, wrong) if trial % 2 else (wrong, right)
        spoilt = shutil.copytree(own, scratch / "spoilt")
        mishap = befall(spoilt, other, draw)
        verdict = judge(*command(spoilt))
        if own == right:
            assert not any(finding["cause"] for finding in verdict["findings"]), mishap
        else:
            assert verdict["verdict"] != "pass" or verdict["coverage"]["trusted"], mishap
        shutil.rmtree(spoilt)
