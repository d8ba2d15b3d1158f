"""Fills a survey's folder with models, graphs, and dumps of mutations that change the logits."""

import json
import os
import random
import shutil
import sys
import warnings
from collections import Counter
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers

import lockstep
from lockstep import family_sites
from lockstep.describing.model import describe
from scripts import tiny_models
from scripts.mutating import mutations, runs
from scripts.mutating.changes import KINDS
from scripts.mutating.folder import Folder
from scripts.mutating.places import Place, places_in

ARCHITECTURES = (
    "llama qwen2 qwen3 gemma2 phi3 gpt2 gpt_neox olmo2 cohere "
    "mixtral qwen2_moe deepseek_v3 mamba2 qwen3_next lfm2"
).split()
# Few layers have a recurrent state, so that kind comes half as often.
_ROUND = [*KINDS, *(kind for kind in KINDS if kind != "recurrent state")]
_NARROW_SHARE = 0.2


def _save(architecture: str, folder: Path) -> Path:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_models.config_of(architecture))
    for name, weight in model.named_parameters():
        # As initialised, a delta rule forgets its state within one token; a trained one does not.
        if name.endswith("linear_attn.A_log"):
            weight.data -= 4
    return tiny_models.save_shaken(model, folder)


class Subject:
    """A model that passes while it is not mutated."""

    def __init__(self, architecture: str, folder: Folder) -> None:
        self.architecture = architecture
        saved = _save(architecture, folder.model(architecture))
        self.model = runs.load(saved)
        if not family_sites.covers(self.model):
            folder.graph(architecture).write_text(json.dumps(describe(saved, 64, False, False)))
        self.logits = {}
        for sequences in (1, 2):
            dump = folder.unmutated(architecture, sequences)
            with lockstep.record(self.model, dump):
                self.logits[sequences] = runs.logits_of(self.model, sequences)
            folder.require_pass(architecture, sequences)

    @cached_property
    def places(self) -> list[Place]:
        return places_in(self.model)

    def reason_to_drop(self, mutation: mutations.Mutation, dump: Path) -> str | None:
        """It leaves a dump only if there is none."""
        try:
            with mutation.planted(self.model), lockstep.record(self.model, dump):
                logits = runs.logits_of(self.model, mutation.sequences)
            reason = "same" if torch.equal(logits, self.logits[mutation.sequences]) else None
        except Exception as error:
            print(f"  {mutation.described()['after']} raises {error!r:.200}", file=sys.stderr)
            reason = "raised"
        if reason:
            shutil.rmtree(dump)
        return reason


def _plant_one(
    subjects: list[Subject], kind: str, dump: Path, chance: random.Random, seen: set[str]
) -> dict[str, Any]:
    is_narrow = chance.random() < _NARROW_SHARE
    dropped: Counter[str] = Counter()
    while True:
        subject = chance.choice(subjects)
        scope = chance.choice(mutations.NARROW_SCOPES) if is_narrow else mutations.EVERYWHERE
        mutation = mutations.draw(subject.model, subject.places, kind, scope, chance)
        if not mutation:
            continue
        described = {"architecture": subject.architecture} | mutation.described()
        if str(described) in seen:
            continue
        seen.add(str(described))
        reason = subject.reason_to_drop(mutation, dump)
        if not reason:
            return described | {"dropped_before": dropped}
        dropped[reason] += 1


def plant(folder: Folder, seed: int, count: int) -> list[dict[str, Any]]:
    warnings.simplefilter("ignore")
    os.environ["USE_HUB_KERNELS"] = "0"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    subjects = [Subject(architecture, folder) for architecture in ARCHITECTURES]
    seen: set[str] = set()
    planted = []
    for number, kind in enumerate(islice(cycle(_ROUND), count)):
        chance = random.Random(f"{seed} {number}")
        one = _plant_one(subjects, kind, folder.mutated(number), chance, seen)
        print(number, one["architecture"], one["after"], file=sys.stderr)
        planted.append({"number": number} | one)
    return planted
