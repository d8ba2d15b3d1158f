"""Records vLLM from inside its worker. docs/engines.md shows the calls."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from lockstep.dump import Dump, Request
from lockstep.recorders.torch_taps import as_array, precision_of, tap_modules


class _Recorder:
    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.batch: Any = None  # while its step lasts

    def start(self, batch: Any) -> Any:
        self.finish()  # a step that wants no logits ends only with the next
        if batch.num_draft_tokens:
            raise ValueError("Lockstep records vLLM only without speculative decoding")
        # Rows are flat, and padded for CUDA graphs.
        starts = batch.query_start_loc_np[: batch.num_reqs + 1].tolist()
        tokens, positions = (
            as_array(one[: starts[-1]]) for one in (batch.input_ids, batch.positions)
        )
        lengths = batch.seq_lens.tolist()
        requests = [
            Request(key, lengths[i] - (starts[i + 1] - starts[i]), starts[i + 1] - starts[i])
            for i, key in enumerate(batch.req_ids[: batch.num_reqs])
        ]
        self.dump.start_step(tokens, requests, positions)
        self.batch = batch
        return batch

    def keep(self, name: str, tensor: Any) -> None:
        if self.batch is not None and tensor.shape[:1] == (self.batch.num_tokens_after_padding,):
            self.dump.keep(name, as_array(tensor[: self.dump.rows]))

    def keep_logits(self, logits: Any) -> Any:
        """Before the sampler changes them in place."""
        if self.batch is not None:
            self.dump.save_logits(as_array(logits), as_array(self.batch.logits_indices))
        self.finish()
        return logits

    def finish(self) -> None:
        if self.batch is not None:
            self.dump.finish_step()
        self.batch = None


class WorkerExtension:
    """vLLM makes this a base class of its worker, so `self` is that worker."""

    def lockstep_start(self: Any, folder: str) -> None:
        config, runner = self.vllm_config, self.model_runner
        if not hasattr(runner, "prepare_inputs"):
            raise ValueError("Lockstep does not know this vLLM's model runner; it knows 0.36's")
        if config.parallel_config.world_size > 1:
            raise ValueError("Lockstep records vLLM only on one device")
        if config.cache_config.enable_prefix_caching:
            raise ValueError("Lockstep records vLLM only with enable_prefix_caching=False")
        model, is_eager = self.get_model(), config.model_config.enforce_eager
        dump = Dump(folder, config.model_config.model, ())
        dump.meta |= {
            "backend": "vLLM",
            "device": str(self.device) if is_eager else f"{self.device}, compiled",
            "precision": precision_of(model),
        }
        recorder = _Recorder(dump)
        prepare, compute = runner.prepare_inputs, model.compute_logits
        with ExitStack() as undo:
            undo.callback(dump.finish)
            undo.callback(recorder.finish)
            undo.enter_context(
                patch.object(
                    runner, "prepare_inputs", lambda *a, **k: recorder.start(prepare(*a, **k))
                )
            )
            undo.enter_context(
                patch.object(
                    model, "compute_logits", lambda *a, **k: recorder.keep_logits(compute(*a, **k))
                )
            )
            # No hook runs in a compiled or captured graph, which therefore shows only its logits.
            if is_eager:
                tap_modules(model, recorder.keep, undo)
            self._lockstep_undo = undo.pop_all()

    def lockstep_stop(self: Any) -> None:
        self._lockstep_undo.close()
