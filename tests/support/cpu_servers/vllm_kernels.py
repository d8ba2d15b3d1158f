"""vLLM's wheel has kernels only for GPUs. These are the few that it needs on a CPU, in PyTorch."""

import torch

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _entries(cache, slots):
    """A cache is [blocks, heads, tokens of a block, head size]."""
    return slots // cache.shape[2], slice(None), slots % cache.shape[2]


def _write(cache, slots, rows, scale, kind):
    used = torch.nonzero(slots >= 0)[:, 0]
    stored = (rows[used].float() / scale).to(_FP8.get(kind, cache.dtype))
    cache[_entries(cache, slots[used])] = stored.view(cache.dtype)


def _read(cache, slots, scale, kind):
    stored = cache[_entries(cache, slots)].view(_FP8.get(kind, cache.dtype))
    return stored.float().transpose(0, 1) * scale


def write_cache(key, value, keys, values, slots, _isa, k_scale, v_scale, kv_cache_dtype):
    _write(keys, slots, key, k_scale, kv_cache_dtype)
    _write(values, slots, value, v_scale, kv_cache_dtype)


def paged_attention(*, query, output, key_cache, value_cache, block_table, **call):
    if not call["causal"]:
        raise NotImplementedError("this attention is causal")
    ends, size, kind = call["query_start_loc"].tolist(), key_cache.shape[2], call["kv_cache_dtype"]
    for request, length in enumerate(call["seq_lens"].tolist()):
        rows = slice(ends[request], ends[request + 1])
        places = torch.arange(length)
        slots = block_table[request, places // size].long() * size + places % size
        keys = _read(key_cache, slots, call["k_scale"], kind)
        values = _read(value_cache, slots, call["v_scale"], kind)
        # [KV heads, heads of each, rows, head size]
        q = query[rows].float().transpose(0, 1).unflatten(0, (len(keys), -1))
        scores = q @ keys[:, None].mT * call["scale"]
        if cap := call["softcap"]:
            scores = torch.tanh(scores / cap) * cap
        distance = places[length - q.shape[2] :, None] - places
        if (slopes := call["alibi_slopes"]) is not None:
            scores -= slopes.float().view(*q.shape[:2], 1, 1) * distance
        window = call["sliding_window"] if call["sliding_window"] > 0 else length
        scores = torch.where((distance >= 0) & (distance < window), scores, -torch.inf)
        if (sinks := call["s_aux"]) is not None:
            sinks = sinks.float().view(*q.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(-1)[..., :length]
        output[rows] = (weights @ values[:, None]).flatten(0, 1).transpose(0, 1)


class _InOneBlock:
    """Triton's interpreter takes its time for each block, so a kernel gets the whole vocabulary."""

    def __init__(self, kernel, blocks_of):
        self.kernel, self.blocks_of = kernel, blocks_of

    def __getitem__(self, grid):
        def launch(*arguments, **named):
            named["BLOCK_SIZE"] <<= (self.blocks_of(*arguments) - 1).bit_length()
            self.kernel[grid[:1]](*arguments, **named)

        return launch


def _speed_up_sampler():
    from vllm.v1.worker.gpu.sample import gumbel, logprob

    # The best of each block is compared afterwards, so those that are not run must lose.
    gumbel._gumbel_sample_kernel = _InOneBlock(
        gumbel._gumbel_sample_kernel,
        lambda _, _stride, best, *_rest: best.fill_(-torch.inf).shape[1],
    )
    logprob._topk_log_softmax_kernel = _InOneBlock(
        logprob._topk_log_softmax_kernel, lambda _, logits, *_rest: logits.shape[1] // 1024 + 1
    )


def register():
    from vllm import _cpu_ops as ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.attention.backends import cpu_attn
    from vllm.v1.sample.ops import topk_topp_sampler as sampler
    from vllm.v1.worker.cpu_worker import CPUWorker

    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = paged_attention
    torch.ops._C.gelu_new = lambda out, x: out.copy_(torch.nn.GELU("tanh")(x))
    # They take any head size and type of cache, whatever the CPU.
    cpu_attn.CPUAttentionBackend.get_supported_head_sizes = lambda: []
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = lambda _: True
    cpu_attn._get_attn_isa = lambda *_, **_named: "vec"
    # For the rest, vLLM has plain code of its own, or can do without.
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch
    utils.check_cpu_sgl_kernel = lambda *_: False
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    # It would sample from memory that nothing wrote, and Triton's interpreter refuses NaN.
    CPUWorker._should_warm_up_model = lambda _: False
    torch.ops._C.init_cpu_memory_env = lambda _: None
    _speed_up_sampler()
