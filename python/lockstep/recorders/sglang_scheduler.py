"""Watches the forward passes of SGLang's scheduler."""

import json
from functools import partial
from itertools import accumulate
from typing import Any

import sglang

from lockstep.recorders.torch_taps import as_array
from lockstep.replies import Settings
from lockstep.serving.declared import declared, local_folder
from lockstep.serving.passes import Asked, Share
from lockstep.serving.recording import Options, Recording, open_dump

_REPRODUCED = """temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty
    min_new_tokens logit_bias""".split()
_OPAQUE = "json_schema regex ebnf structural_tag watermark".split()


def _settings_of(request: Any) -> Settings:
    params = request.sampling_params
    settings = {name: getattr(params, name) for name in _REPRODUCED}
    settings |= {name: True for name in _OPAQUE if getattr(params, name) is not None}
    settings |= {"custom_logit_processor": True} if request.custom_logit_processor else {}
    stop_ids = {*(params.stop_token_ids or ()), *(request.eos_token_ids or ())}
    if request.tokenizer is not None:
        stop_ids |= {*(request.tokenizer.additional_stop_token_ids or ())}
        stop_ids |= {request.tokenizer.eos_token_id} - {None}
    settings |= {"eos_token_id": sorted(stop_ids), "repetition_of_reply": True}
    return {name: value for name, value in settings.items() if value is not None}


def _asked_in(request: Any, runner: Any) -> Asked:
    if request.multimodal_inputs is not None or request.input_embeds is not None:
        return Asked([], {}, obstacle="with media or embeddings")
    if request.sampling_params.beam_width:
        return Asked([], {}, obstacle="of a beam search")
    adapter = ""
    if request.lora_id is not None:
        path = runner.lora_manager.lora_refs[request.lora_id].lora_path
        adapter = local_folder(path, "adapter_config.json")
    return Asked(list(request.origin_input_ids), _settings_of(request), adapter)


def _accepted_rows(batch: Any, index: int, share: Share) -> list[int]:
    """Drafts form a tree, in which each node names its first child and its next sibling."""
    drafts, tokens = batch.spec_info, batch.input_ids[share.rows].tolist()
    if getattr(drafts, "retrieve_next_token", None) is None:  # they are a chain
        return share.rows[: len(share.chosen)]
    children = drafts.retrieve_next_token[index].tolist()
    siblings = drafts.retrieve_next_sibling[index].tolist()
    path = [0]
    for token in share.chosen[:-1]:
        node = children[path[-1]]
        while node >= 0 and tokens[node] != token and siblings[node] >= 0:
            node = siblings[node]
        if node < 0:
            raise ValueError("SGLang accepted more drafts than it had made")
        path.append(node)
    return [share.rows[node] for node in path]


class Watcher:
    """Tells a recording, or something like one, of each pass."""

    def __init__(self, scheduler: Any, recording: Any) -> None:
        self.recording, self.runner = recording, scheduler.tp_worker.model_runner
        self.in_flight: dict[str, Any] = {}
        self.batch: Any = None  # the scheduler's, while its pass lasts
        self.shares: list[Share] = []  # with all their drafts
        self.places: list[int] = []  # of its requests in the table of slots
        self.verified: Any = None  # the runner's batch, if it holds drafts
        recording.watch(scheduler, "process_batch_result", after=self.retire)
        recording.watch(scheduler.model_worker, "forward_batch_generation", self.admit, self.end)
        recording.watch(self.runner, "forward", self.begin, self.keep_logits)

    def _is_prefilled(self, request: Any) -> bool:
        """In this pass."""
        return bool(self.batch.forward_mode.is_extend_or_draft_extend_or_mixed()) and all(
            request is not other for other in self.batch.decoding_reqs or ()
        )

    def admit(self, batch: Any, **_: Any) -> None:
        self.batch, self.shares = batch, []
        for request in batch.reqs:
            # One that began before the recording is passed over, and so is a check of health.
            is_new = self._is_prefilled(request) and not request.output_ids
            if is_new and not request.rid.startswith("HEALTH_CHECK"):
                self.recording.admit(request.rid, partial(_asked_in, request, self.runner))
                self.in_flight[request.rid] = request

    def retire(self, *_: Any, **_named: Any) -> None:
        finished = [name for name, request in self.in_flight.items() if request.finished()]
        for name in finished:
            del self.in_flight[name]
        self.recording.retire(finished)

    def begin(self, batch: Any, **_: Any) -> None:
        if self.batch is None or not self.batch.reqs:
            return
        requests, lengths = self.batch.reqs, batch.seq_lens.tolist()
        self.verified = batch if batch.forward_mode.is_target_verify() else None
        if self.verified:  # its lengths leave out the drafts
            counts = [batch.spec_info.draft_token_num] * len(requests)
            lengths = [length + counts[0] for length in lengths]
        else:
            counts = batch.extend_seq_lens_cpu or [1] * len(requests)
        self.shares, self.places = [], batch.req_pool_indices.tolist()
        for request, count, end, length in zip(
            requests, counts, accumulate(counts), lengths, strict=True
        ):
            share = Share(request.rid, list(range(end - count, end)), length - count)
            if not self.verified and self._is_prefilled(request):
                share.prefill = len(request.origin_input_ids) + len(request.output_ids)
            self.shares.append(share)
        rows = {share.request: share.rows for share in self.shares}
        self.recording.begin(batch.input_ids, batch.positions, rows, batch.out_cache_loc)

    def keep_logits(self, output: Any, *_: Any, **_named: Any) -> None:
        if (logits := output.logits_output.next_token_logits) is None:
            return
        rows = [row for one in self.shares for row in one.rows[0 if self.verified else -1 :]]
        self.recording.keep_logits(logits, rows)

    def end(self, result: Any, batch: Any, **_: Any) -> None:
        shares, self.batch = [], None
        for index, share in enumerate(self.shares):
            if not self.recording.records(share.request):
                continue
            if self.verified:
                chosen = result.next_token_ids.view(len(self.shares), -1)[index]
                share.chosen = chosen[: int(result.accept_lens[index])].tolist()
                share.rows = _accepted_rows(self.verified, index, share)
            elif batch.reqs[index].sampling_params.max_new_tokens != 0:
                share.chosen = [int(result.next_token_ids[index])]
            table = self.runner.req_to_token_pool.req_to_token
            slots = table[self.places[index], : share.cached + len(share.rows)]
            share.slots = as_array(slots).astype("int64")
            shares.append(share)
        self.recording.end(shares)


def describe(scheduler: Any) -> tuple[str, dict[str, Any]]:
    """The model's folder, and what the dump declares."""
    runner, given = scheduler.tp_worker.model_runner, scheduler.server_args
    if given.pp_size > 1 or given.dp_size > 1:
        raise ValueError(
            "of SGLang's kinds of parallelism, Lockstep records only tensor parallelism"
        )
    if not scheduler.is_generation:
        raise ValueError("Lockstep records only an SGLang that generates text")
    graphs = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
    is_compiled = any(one is not None and one is not runner.eager_runner for one in graphs)
    overrides = json.loads(given.json_model_override_args)
    return local_folder(given.model_path, revision=given.revision), declared(
        "SGLang", sglang.__version__, runner.model, is_compiled, runner.kv_cache_dtype, overrides
    )


def attach(scheduler: Any, folder: str, options: Options) -> Recording:
    source, meta = describe(scheduler)
    group = scheduler.tp_group
    dump = open_dump(
        folder, options.source or source, group.rank_in_group, group.world_size, options.skip
    )
    recording = Recording(dump, options)
    recording.declare(meta)
    with recording.stopping_on_error():
        watcher = Watcher(scheduler, recording)
        # No hook runs inside a captured graph, and a tensor is of use only if every step has it.
        if not meta["device"].endswith("compiled"):
            recording.tap(watcher.runner.model)
    return recording
