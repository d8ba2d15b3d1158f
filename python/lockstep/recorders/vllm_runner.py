"""Watches vLLM's model runner, inside a worker."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import vllm
from vllm.model_executor.layers.attention import Attention

from lockstep.recorders.torch_taps import as_array
from lockstep.replies import Settings
from lockstep.serving.declared import declared, local_folder
from lockstep.serving.passes import NO_SLOT, Asked, Share
from lockstep.serving.recording import Options, Recording, open_dump

_NULL_BLOCK = 0
_REPRODUCED = """temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty
    min_tokens logit_bias allowed_token_ids""".split()
_OPAQUE = "structured_outputs thinking_token_budget trace_decode_token_ids".split()


def _settings_of(params: Any, config: Any) -> Settings:
    settings = {name: getattr(params, name) for name in _REPRODUCED} | {
        "eos_token_id": sorted(params.all_stop_token_ids),
        "bad_words_ids": params.bad_words_token_ids,
        "suppress_tokens": config.model_config.masked_token_ids,
    }
    settings |= {name: True for name in _OPAQUE if getattr(params, name) is not None}
    settings |= {"logits_processors": True} if config.model_config.logits_processors else {}
    return {name: value for name, value in settings.items() if value is not None}


def _asked_in(new: Any, config: Any) -> Asked:
    if new.mm_features or new.prompt_embeds is not None:
        return Asked([], {}, obstacle="with media or embeddings")
    if len(new.prefill_token_ids) > new.prompt_len:
        return Asked([], {}, obstacle="begun before the recording")
    lora = new.lora_request
    adapter = local_folder(lora.lora_path, "adapter_config.json") if lora else ""
    return Asked(list(new.prefill_token_ids), _settings_of(new.sampling_params, config), adapter)


def _overrides_of(config: Any, source: str) -> dict[str, Any]:
    if not callable(config.hf_overrides):
        return dict(config.hf_overrides)
    from transformers import AutoConfig

    stored = AutoConfig.from_pretrained(source, trust_remote_code=config.trust_remote_code)
    before, after = stored.to_dict(), config.hf_overrides(deepcopy(stored)).to_dict()
    return {name: value for name, value in after.items() if value != before.get(name)}


def _group_of_keys(runner: Any) -> int | None:
    """The part of the cache whose slots tell most about where a request's tokens came from."""
    groups = runner.kv_cache_config.kv_cache_groups
    with_slots = [index for index, group in enumerate(groups) if group.uses_slot_mapping]
    return min(with_slots, key=lambda index: groups[index].sliding_window_reach > 0, default=None)


class _Watcher:
    def __init__(self, runner: Any, recording: Recording, is_eager: bool) -> None:
        self.runner, self.recording, self.is_eager = runner, recording, is_eager
        self.group = _group_of_keys(runner)
        self.batch: Any = None  # while its pass lasts
        self.rows: dict[str, range] = {}
        self.blocks: Any = None  # by request of the batch

    def admit(self, scheduled: Any) -> None:
        for new in scheduled.scheduled_new_reqs:
            self.recording.admit(new.req_id, partial(_asked_in, new, self.runner.vllm_config))

    def retire(self, scheduled: Any) -> None:
        self.recording.retire(scheduled.finished_req_ids)

    def begin(self, tables: Any, batch: Any) -> None:
        starts = batch.query_start_loc[: batch.num_reqs + 1].tolist()
        self.rows = dict(zip(batch.req_ids, map(range, starts, starts[1:]), strict=True))
        self.batch, slots = batch, None
        if self.group is not None:
            self.blocks, slots = (part[self.group] for part in tables)
        self.recording.begin(batch.input_ids, batch.positions, self.rows, slots)

    def keep_last_states(self, states: Any, *_: Any) -> None:
        """No hook runs inside a compiled or captured graph, but its result has every row."""
        if not self.is_eager:
            self.recording.keep(iter([("hidden_states", states)]))

    def keep_attention(
        self, path: str, _result: Any, _layer: Any, *inputs: Any, **named: Any
    ) -> None:
        """What a fused kernel takes or gives in 8 bits is no site."""
        tensors = zip(("q", "k", "v", "out"), (*inputs[:3], named["output"]), strict=True)
        self.recording.keep(
            (f"{path}.{name}", one) for name, one in tensors if one is not None and one.itemsize > 1
        )

    def keep_logits(self, logits: Any, *_: Any) -> None:
        if self.batch is not None:
            self.recording.keep_logits(logits, self.batch.logits_indices.tolist())

    def _slots_of(self, index: int, tokens: int) -> Any:
        if self.group is None:
            return None
        size, places = self.runner.block_tables.block_sizes[self.group], np.arange(tokens)
        blocks = as_array(self.blocks[index, : (tokens + size - 1) // size]).astype(np.int64)
        blocks = blocks[places // size]
        return np.where(blocks == _NULL_BLOCK, NO_SLOT, blocks * size + places % size)

    def end(self, result: Any, *_: Any) -> None:
        batch, self.batch = self.batch, None
        if batch is None:
            return
        shares = []
        if any(map(self.recording.records, self.rows)):
            output, counts, rejected = result
            chosen, lengths = output.sampled_token_ids.tolist(), batch.seq_lens.tolist()
            for index, (request, rows) in enumerate(self.rows.items()):
                if not self.recording.records(request):
                    continue
                kept, cached = rows[: len(rows) - int(rejected[index])], lengths[index] - len(rows)
                share = Share(
                    request, list(kept), cached, self._slots_of(index, cached + len(kept))
                )
                share.chosen = chosen[index][: int(counts[index])]
                if batch.is_prefilling_np[index]:
                    share.prefill = int(batch.prefill_len_np[index])
                shares.append(share)
        self.recording.end(shares)


def attach(worker: Any, folder: str, options: Options) -> Recording:
    config, runner, model = worker.vllm_config, worker.model_runner, worker.get_model()
    of_model, parallel = config.model_config, config.parallel_config
    if not all(hasattr(runner, name) for name in ("prepare_attn", "model_state")):
        raise ValueError("Lockstep does not know this vLLM's model runner; it knows 0.36's")
    if parallel.world_size_across_dp > parallel.tensor_parallel_size:
        raise ValueError("of vLLM's kinds of parallelism, Lockstep records only tensor parallelism")
    if of_model.runner_type != "generate":
        raise ValueError("Lockstep records only a vLLM that generates text")

    source = local_folder(of_model.model, revision=of_model.revision)
    graphs = config.compilation_config.cudagraph_mode
    is_eager = not config.compilation_config.mode and not graphs
    cache, overrides = config.cache_config.cache_dtype, _overrides_of(of_model, source)
    meta = declared("vLLM", vllm.__version__, model, not is_eager, cache, overrides)
    dump = open_dump(
        folder, options.source or source, worker.rank, parallel.world_size, options.skip
    )
    recording = Recording(dump, options)
    recording.declare(meta)
    watcher = _Watcher(runner, recording, is_eager)
    with recording.stopping_on_error():
        recording.watch(runner, "finish_requests", before=watcher.retire)
        recording.watch(runner, "add_requests", before=watcher.admit)
        recording.watch(runner, "prepare_attn", after=watcher.begin)
        recording.watch(runner.model_state, "compute_sample_logits", after=watcher.keep_logits)
        recording.watch(runner, "sample", before=watcher.keep_last_states, after=watcher.end)
        if is_eager:
            recording.tap(model)
        elif not (graphs and graphs.has_full_cudagraphs()) and not options.layers_only:
            # A compiled graph calls out to attention, which stays in Python.
            for path, module in model.named_modules():
                if isinstance(module, Attention) and not module.use_direct_call:
                    recording.watch(
                        module.impl, "forward", after=partial(watcher.keep_attention, path)
                    )
    return recording
