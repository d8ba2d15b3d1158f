"""Writes a gate of one block of cases."""

import json


def one_block(folder, model, *, feed="tokens = [5, 6, 7, 8, 9, 10]", run=None, extra="", **axes):
    """`feed` is the input's TOML, and `run` the command of the backend 'mine'."""
    backend = "mine" if run else "avx"
    axes = {"backends": backend, "precisions": "f32", "caches": "f32"} | axes
    lines = [f"models.m = '{model}'", f"inputs.i = {{ {feed} }}"]
    lines += [f"engines.mine = {json.dumps(str(run))}", "[[cases]]", "models = 'm'", "inputs = 'i'"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in axes.items()]
    (folder / "gate.toml").write_text("\n".join([*lines, extra]))
    return folder / "gate.toml"
