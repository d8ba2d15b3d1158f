"""llama.cpp with a model and an input, which it can run again and again."""

import ctypes
import os
import sys
from collections import defaultdict
from ctypes import addressof, c_int32, c_void_p
from typing import Any

import numpy as np

from lockstep_llama import Refusal, structs
from lockstep_llama.library import Library
from lockstep_llama.observer import Observer
from lockstep_llama.options import CACHE_TYPES, Options
from lockstep_llama.recorder import Recorder
from lockstep_llama.steps import Step, count_sequences, steps_of_prompts, steps_of_tokens

_GPU_TYPES = 1, 2  # with memory of its own, and integrated
_DECODE = 1  # for llama_process
_OTHER_KIND = "the model is neither a causal language model nor an encoder that gives embeddings"


class Session:
    def __init__(self, options: Options, library: Library) -> None:
        self._library, self._call = library, library.call
        self.observer = Observer(library)
        self.device = self._device_named(options.device)  # None for the CPU alone
        self.model = self._load_model(options)
        self._vocab = self._call.llama_model_get_vocab(self.model)
        self._vocab_size: int = self._call.llama_vocab_n_tokens(self._vocab)
        self.steps = self._steps_of(options)
        # Only flash attention can read quantised values.
        is_readable = options.flash_attention or not options.cache.startswith("q")
        self.value_cache = options.cache if is_readable else "f16"
        self.architecture = self.setting("general.architecture")
        self.is_an_encoder = self.setting(f"{self.architecture}.attention.causal") == "false"
        if self.is_an_encoder and (len(self.steps) > 1 or count_sequences(self.steps) > 1):
            raise Refusal("an encoder takes one text, in one step")
        self._context = self._make_context(options)
        self._cache = self._call.llama_get_memory(self._context)
        if not self._cache and not self.is_an_encoder:
            raise Refusal(_OTHER_KIND)

    def close(self) -> None:
        self._call.llama_free(self._context)

    def setting(self, key: str) -> str:
        """Empty if the model lacks it."""
        text = ctypes.create_string_buffer(128)
        self._call.llama_model_meta_val_str(self.model, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    def run(self, steps: list[Step], recorder: Recorder) -> Any:
        """From an empty cache. Returns the logits of each step's last row."""
        self._call.llama_memory_clear(self._cache, True)
        lengths: dict[int, int] = defaultdict(int)
        last_rows = []
        for step in steps:
            self._change_cache(step, lengths)
            positions = []
            for sequence in step.sequences:
                positions.append(lengths[sequence])
                lengths[sequence] += 1
            recorder.start_step(step)
            has_run = self._feed(step, positions, recorder)
            if not has_run or not (first := self._call.llama_get_logits(self._context)):
                raise Refusal("llama.cpp gives no logits for these tokens")
            logits = np.ctypeslib.as_array(first, (len(step.tokens), self._vocab_size))
            recorder.finish_step(logits)
            last_rows.append(logits[-1].copy())
        return np.array(last_rows)

    def embed(self, recorder: Recorder) -> tuple[bool, Any]:
        """Of an encoder: whether it pools, and the text's embedding or else those of its tokens."""
        call, step = self._call, self.steps[0]
        if not self._feed(step, list(range(len(step.tokens))), recorder):
            raise Refusal("llama.cpp gives no embeddings for these tokens")
        pooled = call.llama_get_embeddings_seq(self._context, 0)
        shape = 1 if pooled else len(step.tokens), call.llama_model_n_embd(self.model)
        first = pooled or call.llama_get_embeddings(self._context)
        return bool(pooled), np.ctypeslib.as_array(first, shape).copy()

    def _feed(self, step: Step, positions: list[int], recorder: Recorder) -> bool:
        with self.observer.showing_nodes_to(recorder):
            return (self._process if self._library.has_process else self._decode)(step, positions)

    def _device_named(self, name: str) -> int | None:
        if name.lower() == "cpu":
            return None
        call = self._call
        devices = map(call.ggml_backend_dev_get, range(call.ggml_backend_dev_count()))
        gpus: dict[str, int] = {
            call.ggml_backend_dev_name(device).decode(): device
            for device in devices
            if call.ggml_backend_dev_type(device) in _GPU_TYPES
        }
        found = next(iter(gpus.values()), None) if name == "gpu" else gpus.get(name)
        if found is None:
            names = ", ".join(["cpu", *gpus])
            raise Refusal(f"there is no device '{name}'; this llama.cpp has {names}")
        return found

    def _params(self, of: str, layout: structs.Layout, **values: int) -> structs.Params:
        defaults = getattr(self._call, f"llama_{of}_default_params")()
        params = structs.with_fields(defaults, layout, **values)
        if params is None:
            raise self._library.not_understood(f"a {of} has other parameters there")
        return params

    def _load_model(self, options: Options) -> int:
        overrides = (structs.Override * (len(options.overrides) + 1))()
        for override, (key, value) in zip(overrides, options.overrides.items(), strict=False):
            override.tag, override.key, override.value = override.REAL, os.fsencode(key), value
        devices = (c_void_p * 2)(self.device)
        self._read_by_the_model = overrides, devices
        all_or_some = -1 if options.gpu_layers is None else options.gpu_layers
        params = self._params(
            "model",
            structs.MODEL,
            devices=addressof(devices),
            n_gpu_layers=all_or_some if self.device else 0,
            kv_overrides=addressof(overrides),
        )
        model: int = self._call.llama_model_load_from_file(os.fsencode(options.model), params)
        if not model:
            raise Refusal("llama.cpp cannot load the model")
        if self._call.llama_model_has_encoder(model) or self._call.llama_model_is_diffusion(model):
            raise Refusal(_OTHER_KIND)
        used = [line for line in self._library.log if "Using metadata override" in line]
        for key in options.overrides:
            if not any(f"'{key}'" in line for line in used):
                print(f"lockstep-llama: warning: llama.cpp did not use {key}", file=sys.stderr)
        return model

    def _steps_of(self, options: Options) -> list[Step]:
        if options.image:
            return [Step([0], [0])]  # the language model does not run
        if options.prompts:
            steps = steps_of_prompts(options.prompts, options.step_sizes)
        else:
            steps = steps_of_tokens(options.tokens or self._ids_of(options.prompt or ""), options)
        if (highest := max(max(step.tokens) for step in steps)) >= self._vocab_size:
            raise Refusal(f"token {highest} is past the model's {self._vocab_size} ids")
        return steps

    def _ids_of(self, prompt: str) -> list[int]:
        text = os.fsencode(prompt)

        def tokenize(ids: Any) -> int:
            call = self._call.llama_tokenize
            return int(call(self._vocab, text, len(text), ids, len(ids), True, True))

        ids = (c_int32 * abs(tokenize((c_int32 * 0)())))()  # without room, it gives minus the count
        if tokenize(ids) <= 0:
            raise Refusal("the prompt gives no tokens")
        return list(ids)

    def _make_context(self, options: Options) -> int:
        sizes, sequences = [len(step.tokens) for step in self.steps], count_sequences(self.steps)
        # Only a decoder's graph has a rounding for that kernel of flash attention.
        sums_in_f16 = not self._library.has_process and max(sizes) < 64
        params = self._params(
            "context",
            structs.CONTEXT,
            n_ctx=sum(sizes),
            n_seq_max=sequences,
            n_batch=max(sequences, *sizes),
            n_ubatch=max(sequences, *sizes),  # one graph for each call
            flash_attn_type=options.flash_attention and not (self.is_an_encoder and sums_in_f16),
            cb_eval=self.observer.address,
            embeddings=self.is_an_encoder,
            type_k=CACHE_TYPES[options.cache],
            type_v=CACHE_TYPES[self.value_cache],
            offload_kqv=self.device is not None,
            op_offload=False,  # so that an op runs where its weights are
            swa_full=True,  # so that a cache slot is a position
            kv_unified=True,  # so that a call's rows stay in their order
        )
        context: int = self._call.llama_init_from_model(self.model, params)
        if not context:
            raise Refusal("llama.cpp cannot make a context with these options")
        self._call.llama_set_n_threads(context, options.threads, options.threads)
        return context

    def _change_cache(self, step: Step, lengths: dict[int, int]) -> None:
        for sequence, source, length in step.forks:
            self._call.llama_memory_seq_cp(self._cache, source, sequence, 0, length)
            lengths[sequence] = length
        for sequence, length in step.rewinds:
            lengths[sequence] = length
            if not self._call.llama_memory_seq_rm(self._cache, sequence, length, -1):
                raise Refusal("llama.cpp cannot take tokens back from this model's cache")

    # Both of these want every row's logits, or the last layer would drop the other rows.

    def _process(self, step: Step, positions: list[int]) -> bool:
        call = self._call
        batch = call.llama_batch_ext_init(self._context)
        try:
            for token, sequence, position in zip(
                step.tokens, step.sequences, positions, strict=True
            ):
                row = call.llama_batch_ext_add_token(batch, sequence, token)
                if row < 0 or not call.llama_batch_ext_set_pos(batch, row, c_int32(position)):
                    return False
                call.llama_batch_ext_set_output_logits(batch, row, True)
            return bool(call.llama_process(self._context, _DECODE, batch) == 0)
        finally:
            call.llama_batch_ext_free(batch)

    def _decode(self, step: Step, positions: list[int]) -> bool:
        rows = len(step.tokens)
        sequences = np.array(step.sequences, np.int32)
        arrays: dict[str, Any] = {
            "token": np.array(step.tokens, np.int32),
            "pos": np.array(positions, np.int32),
            "n_seq_id": np.ones(rows, np.int32),
            "seq_id": sequences.ctypes.data + sequences.itemsize * np.arange(rows, dtype=np.uintp),
            "logits": np.ones(rows, np.int8),
        }
        batch = structs.Batch(rows, **{name: own.ctypes.data for name, own in arrays.items()})
        return bool(self._call.llama_decode(self._context, batch) == 0)
