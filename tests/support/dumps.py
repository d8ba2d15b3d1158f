"""Writes dump folders with numpy. Run as a script it is an engine, with the options of trace."""

import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np

from tests.support import traces
from tests.support.program import record

ROOT = Path(__file__).parents[2]


def engine(*arguments):
    """A command for --run."""
    return f"cd {shlex.quote(str(ROOT))} && " + shlex.join(
        [sys.executable, "-m", "tests.support.dumps", *arguments]
    )


def save_npy(path, values):
    np.save(f"{path}.npy", values)


def edit_meta(folder, **changes):
    file = folder / "meta.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def dump(trace, folder, wanted=lambda name: True, save=save_npy):
    arrays = traces.read(trace)
    for step in np.unique(arrays["steps"]):
        rows = arrays["steps"] == step
        (folder / f"step{step}").mkdir(parents=True)
        np.save(folder / f"step{step}" / "tokens.npy", arrays["tokens"][rows].astype(np.int64))
        for name in filter(wanted, set(arrays) - set(traces.ROW_COLUMNS)):
            values = arrays[name][rows]
            if name.endswith(("attn_scores", "attn_probs")):
                values = values[..., : arrays["positions"][rows].max() + 1]
            save(folder / f"step{step}" / name.replace("/", "."), values)
    return folder


if __name__ == "__main__":
    print("an engine may chatter")
    target = Path(os.environ["LOCKSTEP_DUMP"])
    job = (
        "--tokens-file",
        os.environ["LOCKSTEP_TOKENS_FILE"],
        "--steps",
        os.environ["LOCKSTEP_STEPS"],
    )
    dump(record(os.environ["LOCKSTEP_MODEL"], target / "scratch.h5", *job, *sys.argv[1:]), target)
