"""Usage: JOB ARGUMENTS. What the tests do inside a server's own Python.

A job writes its dumps in the working folder, and its result to result.json.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import lockstep


def ids(seed, count):
    """They repeat, so that n-grams are found."""
    return [(seed * 53 + (index % 11) * 17) % 251 + 3 for index in range(count)]


@contextmanager
def planted(fault):
    Path(os.environ["PLANTED_FAULT"]).write_text(fault)
    yield
    Path(os.environ["PLANTED_FAULT"]).write_text("")


def failure_of(engine, folder, work, **options):
    try:
        with lockstep.record(engine, folder, **options):
            work()
    except (ValueError, KeyError, lockstep.CouldNotJudge) as error:
        return str(error)
    return None


def start_vllm(model, **settings):
    import vllm

    usual = {"enforce_eager": True, "max_model_len": 128, "block_size": 32, "max_num_seqs": 4}
    llm = vllm.LLM(model, skip_tokenizer_init=True, **usual | settings)

    def generate(*requests, **named):
        """Each is a prompt and its settings."""
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        usual = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
        params = [vllm.SamplingParams(**usual | own) for _, own in requests]
        return llm.generate(prompts, params, use_tqdm=False, **named)

    return llm, generate


def vllm_under_pressure(model, adapter):
    """A small cache, short steps, n-gram drafts, and all that a dump must declare."""
    from vllm.lora.request import LoRARequest

    llm, generate = start_vllm(
        model,
        num_gpu_blocks_override=6,
        max_num_batched_tokens=40,
        speculative_config={
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_max": 3,
            "prompt_lookup_min": 1,
        },
        hf_overrides={
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
            "rms_norm_eps": 1e-3,
        },
        kv_cache_dtype="fp8",
        enable_lora=True,
        disable_log_stats=False,
    )
    lora = LoRARequest("adapter", 1, adapter)
    with lockstep.record(llm, "pressed"):
        generate(
            (ids(1, 58), {"max_tokens": 16}),
            (ids(2, 26), {"max_tokens": 16, "temperature": 0.7, "top_k": 3, "seed": 1, "n": 2}),
            (ids(3, 27), {"max_tokens": 12, "frequency_penalty": 0.5, "logit_bias": {20: 4}}),
        )
    counts = {one.name: one.value for one in llm.get_metrics() if hasattr(one, "value")}
    with lockstep.record(llm, "adapted"):
        generate((ids(4, 9), {}), (ids(5, 7), {}), lora_request=[lora, None])

    def give_up():
        generate((ids(6, 5), {}))
        raise KeyError("of the user")

    return {
        "counts": counts,
        "not empty": failure_of(llm, "pressed", lambda: None),
        "idle": failure_of(llm, "idle", lambda: None),
        "interrupted": failure_of(llm, "interrupted", give_up),
    }


def vllm_on_two_ranks(model, draft):
    llm, generate = start_vllm(
        model,
        tensor_parallel_size=2,
        speculative_config={"method": "draft_model", "model": draft, "num_speculative_tokens": 2},
        worker_extension_cls="lockstep.recorders.vllm_worker.WorkerExtension",
    )
    requests = [(ids(1, 40), {"max_tokens": 6}), (ids(1, 36), {"temperature": 1, "seed": 1})]
    llm.collective_rpc("lockstep_start", args=("clean",))
    generate(*requests)
    reports = llm.collective_rpc("lockstep_stop")
    not_empty = failure_of(llm, "clean", lambda: None)
    with planted("values 1 1.1"), lockstep.record(llm, "wrong"):
        generate((ids(2, 9), {}))
    return {"reports": reports, "not empty": not_empty}


def vllm_compiled(model):
    llm, generate = start_vllm(model, enforce_eager=False)
    generate((ids(1, 5), {}))  # which compiles it
    with lockstep.record(llm, "clean"):
        generate((ids(2, 20), {}), (ids(3, 9), {}))
    with planted("values 1 1.1"), lockstep.record(llm, "wrong"):
        generate((ids(4, 20), {}))


def start_sglang(model, **settings):
    import sglang

    engine = sglang.Engine(
        model_path=model,
        device="cpu",
        skip_tokenizer_init=True,
        disable_decode_cuda_graph=True,
        disable_prefill_cuda_graph=True,
        **{"max_total_tokens": 512} | settings,
    )

    def generate(*requests):
        usual = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
        return engine.generate(
            input_ids=[prompt for prompt, _ in requests],
            sampling_params=[usual | own for _, own in requests],
        )

    return engine, generate


def sglang_on_two_ranks(model):
    """With short steps, a small cache and an override. Its own dumper may be on too."""
    engine, generate = start_sglang(
        model,
        tp_size=2,
        chunked_prefill_size=16,
        max_total_tokens=80,
        schedule_conservativeness=0.01,
        json_model_override_args=json.dumps({"rms_norm_eps": 1e-3}),
    )
    with lockstep.record(engine, "clean"):
        generate((ids(1, 20), {}))
        replies = generate(
            (ids(1, 24), {"max_new_tokens": 20, "repetition_penalty": 1.5, "presence_penalty": 1}),
            (ids(2, 18), {"max_new_tokens": 20, "temperature": 0.8, "min_p": 0.2}),
            (ids(2, 19), {"max_new_tokens": 20, "logit_bias": {"20": 3}}),
        )
    engine.shutdown()
    return [one["meta_info"] for one in replies]


def sglang_with_drafts(model):
    engine, generate = start_sglang(
        model, speculative_algorithm="NGRAM", speculative_num_draft_tokens=6
    )
    # The second time it has seen its own replies, and some of their endings differ.
    requests = [(ids(1, 20), {"max_new_tokens": 12}), (ids(1, 21), {"max_new_tokens": 12})]
    with lockstep.record(engine, "drafted"):
        replies = generate(*requests) + generate(*requests)
    engine.shutdown()
    return [one["meta_info"] for one in replies]


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
