"""Records an ONNX Runtime session, by running a twin whose graph gives every value as an output."""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime

from lockstep.batch import Batch
from lockstep.dump import Dump, coarsest_precision


def _twin_of(session: Any, scratch: Path) -> tuple[Any, list[str]]:
    """The graph is optimised first, so that fused kernels stay. Also gives the values' names."""

    def start(model: Any, options: Any) -> Any:
        providers = [
            (name, session.get_provider_options()[name]) for name in session.get_providers()
        ]
        options.log_severity_level = 3  # errors only
        return onnxruntime.InferenceSession(model, options, providers)

    file = str(scratch / "optimised.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = session.get_session_options().graph_optimization_level
    options.optimized_model_filepath = file
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    start(session._model_path or session._model_bytes, options)

    model = onnx.load(file, load_external_data=False)
    outputs = {output.name for output in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name]
    model.graph.output.extend(onnx.ValueInfoProto(name=one) for one in names if one not in outputs)
    Path(file).write_bytes(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return start(file, options), names


def _start_step(batch: Batch, feeds: dict[str, Any]) -> None:
    arrays = {name: np.asarray(one) for name, one in feeds.items()}
    tokens = np.atleast_2d(arrays.get("input_ids", next(iter(arrays.values()))))
    if tokens.dtype.kind not in "iu" or tokens.ndim > 2:
        raise ValueError("lockstep.record needs input_ids, as [batch, tokens]")
    width = tokens.shape[1]
    mask, positions = arrays.get("attention_mask"), arrays.get("position_ids")
    # The mask covers the past too. A cache is [batch, heads, tokens, width], but may not be full.
    pasts = [one.shape[2] for name, one in arrays.items() if "past" in name and one.ndim == 4]
    batch.start_step(
        tokens,
        max(pasts, default=0) if mask is None else max(mask.shape[-1] - width, 0),
        mask if mask is not None and mask.ndim == 2 else None,
        None if positions is None else positions.reshape(-1, width)[: len(tokens)],
    )


def _is_more_than_a_decoder(feeds: dict[str, Any], outputs: list[str]) -> bool:
    """By the names that transformers' exporters give."""
    others = {
        "token_type_ids",
        "pixel_values",
        "input_features",
        "input_values",
        "decoder_input_ids",
    }
    return not (
        {"last_hidden_state", "sentence_embedding"}.isdisjoint(outputs) and others.isdisjoint(feeds)
    )


def _save_call(
    dump: Dump, feeds: dict[str, Any], values: dict[str, Any], results: dict[str, Any]
) -> None:
    for name, one in values.items():
        if name not in results and one.dtype.kind == "f":
            dump.keep(f"onnx.{name}", one)
    for name, one in (feeds | results).items():
        dump.save(re.sub(r"\W", "_", name), one)
    dump.save_call({"inputs": [re.sub(r"\W", "_", name) for name in feeds]})


def attach(session: Any, dump: Dump, undo: ExitStack) -> None:
    scratch = Path(undo.enter_context(tempfile.TemporaryDirectory()))
    twin, names = _twin_of(session, scratch)
    outputs = [output.name for output in session.get_outputs()]
    of_logits = "logits" if "logits" in outputs else outputs[0]
    dump.meta |= {"backend": "ONNX Runtime", "device": session.get_providers()[0]}
    dump.meta["engine"] = f"ONNX Runtime {onnxruntime.__version__}"
    run_unobserved, batch = session.run, Batch(dump, undo)

    def run(wanted: Any, feeds: dict[str, Any], *rest: Any, **named: Any) -> Any:
        is_of_calls = _is_more_than_a_decoder(feeds, outputs)
        if is_of_calls:
            dump.open_call()
        else:
            _start_step(batch, feeds)
        results = dict(zip(outputs, run_unobserved(outputs, feeds, *rest, **named), strict=True))
        values = dict(zip(names, twin.run(names, feeds), strict=True))
        arrays = {name: one for name, one in values.items() if isinstance(one, np.ndarray)}
        # The results are those of the session itself, so that a pass speaks for it and not only
        # for its twin.
        if is_of_calls:
            _save_call(dump, feeds, arrays, results)
        else:
            for name, one in arrays.items():
                if name != of_logits:
                    batch.keep(name, one)
            batch.save_logits(results[of_logits])
        floats = {one.dtype for one in arrays.values() if one.dtype.kind == "f"}
        dump.meta["precision"] = coarsest_precision(floats)
        dump.finish_step()
        return [results[name] for name in wanted or outputs]

    def refuse(*_: Any, **_named: Any) -> None:
        raise ValueError("lockstep.record takes a session's run(), but no I/O binding or OrtValue")

    undo.enter_context(patch.object(session, "run", run))
    for method in ("run_with_iobinding", "run_with_ort_values", "run_async"):
        undo.enter_context(patch.object(session, method, refuse))
