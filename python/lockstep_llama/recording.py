"""Runs llama.cpp with and without a recorder, and writes the dump."""

import json
from typing import Any

import numpy as np

from lockstep.dump import Dump
from lockstep_llama import Refusal
from lockstep_llama.choosing_sites import choose_sites
from lockstep_llama.family_recorder import ARCHITECTURES, FamilyRecorder
from lockstep_llama.graph_recorder import GraphRecorder, Lister
from lockstep_llama.library import Library
from lockstep_llama.listing import Listing
from lockstep_llama.options import Options
from lockstep_llama.projector import Projector
from lockstep_llama.recorder import Recorder
from lockstep_llama.session import Session
from lockstep_llama.steps import Step, is_plain
from lockstep_llama.tower_recording import record_encoder, record_projector

_CHANGE_BY_F32_ROUNDING = 1e-5  # of the logits
_MOST_TOKENS_WITH_SCORES = 256  # past this, scores and probabilities would dwarf the other sites


def _change_in(logits: Any, others: Any) -> float:
    """The length of the difference over that of the logits, or 1 if only one run's are finite."""
    is_finite = np.isfinite(logits)
    if not np.array_equal(is_finite, np.isfinite(others)):
        return 1.0
    own = logits[is_finite].astype(np.float64)
    difference, size = np.linalg.norm(own - others[is_finite]), np.linalg.norm(own)
    return float(difference / max(size, difference)) if difference else 0.0


def _how_to_observe(options: Options, session: Session) -> str:
    is_dense = session.setting(f"{session.architecture}.expert_count") in ("", "0")
    has_sites = session.architecture in ARCHITECTURES and is_dense and session.device is None
    observe = options.observe or ("sites" if has_sites else "auto")
    if observe == "sites" and not has_sites:
        raise Refusal("--observe sites is for a built-in family on the CPU")
    if observe != "sites" and not is_plain(session.steps):
        raise Refusal("several sequences, or a rewind, need a built-in family on the CPU")
    return observe


def _meta(options: Options, library: Library, session: Session) -> dict[str, Any]:
    device = "cpu"
    if session.device:
        name = library.call.ggml_backend_dev_name(session.device)
        card = library.call.ggml_backend_dev_description(session.device)
        device = (b"%s (%s)" % (name, card)).decode(errors="replace")
    return {
        "model": str((options.mmproj or options.model).absolute()),
        "backend": "llama.cpp",
        "engine": f"llama.cpp, with {library.version}",
        "device": device,
    }


def _arithmetic(options: Options, session: Session, lister: Lister) -> dict[str, Any]:
    # By the graph, because llama.cpp turns flash attention off for some models.
    is_fused = any(node.op == "FLASH_ATTN_EXT" for node in lister.listing.nodes)
    keys, values = (
        "f16" if is_fused and cache == "f32" else cache  # flash attention casts it
        for cache in (options.cache, session.value_cache)
    )
    numerics = {
        "ggml_kernels": True,
        "attention": "fused" if is_fused else "eager",
        "f16_value_sum": lister.has_flash_attention_on_cpu,
    }
    if values != keys:
        numerics["kv_values"] = values
    if session.device:
        numerics["ggml_gpu_kernels"] = True
    return {"precision": "f32", "kv": keys, "numerics": numerics}


def _record_sites(library: Library, session: Session, dump: Dump) -> Any:
    tokens = sum(len(step.tokens) for step in session.steps)
    recorder = FamilyRecorder(
        dump,
        library.call.llama_model_n_head(session.model),
        library.call.llama_model_n_head_kv(session.model),
        keeps_scores=tokens <= _MOST_TOKENS_WITH_SCORES and is_plain(session.steps),
    )
    return session.run(session.steps, recorder)


def _record_nodes(
    session: Session, dump: Dump, listing: Listing, observe: str, unobserved: Any
) -> Any:
    choose_sites(listing, "all" if observe == "auto" else observe)
    if observe == "auto":
        trial = session.run(session.steps, GraphRecorder(None, listing))
        if _change_in(trial, unobserved) > _CHANGE_BY_F32_ROUNDING:
            choose_sites(listing, "kept")
    recorder = GraphRecorder(dump, listing)
    logits = session.run(session.steps, recorder)
    tensors = recorder.keep_whole_sites(dump)
    (dump.folder / "ggml-graph.json").write_text(json.dumps(recorder.graph()))
    pairs_neighbours = any(node.op == "ROPE" and node.settings[2] == 0 for node in listing.nodes)
    dump.meta |= {
        "tensors": tensors,
        "sites": "logits",
        "qk_order": "interleaved" if pairs_neighbours else "halves",
    }
    return logits


def _record_decoder(
    options: Options, library: Library, session: Session, dump: Dump
) -> tuple[Any, Any]:
    """Returns its logits, and those of a run that is not observed."""
    observe = _how_to_observe(options, session)
    lister = Lister()
    session.run([Step(session.steps[0].tokens[:1], [0])], lister)
    if not lister.listing.nodes:
        raise library.not_understood("it shows no node of its graph")
    dump.meta |= _arithmetic(options, session, lister)
    unobserved = session.run(session.steps, Recorder())
    if observe == "sites":
        return _record_sites(library, session, dump), unobserved
    return _record_nodes(session, dump, lister.listing, observe, unobserved), unobserved


def record(options: Options, library: Library) -> None:
    dump = Dump(options.output, None, ())
    session = Session(options, library)
    dump.meta = _meta(options, library, session)
    if session.device and (options.mmproj or session.is_an_encoder):
        raise Refusal("an encoder or a projector is recorded only on the CPU")
    if options.mmproj:
        results = record_projector(Projector(options, library, session), dump)
    elif session.is_an_encoder:
        results = record_encoder(session, dump)
    else:
        results = _record_decoder(options, library, session, dump)
    dump.meta["unobserved_change"] = _change_in(*results)
    dump.finish()
    session.close()
