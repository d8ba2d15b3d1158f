"""SGLang's attention in plain PyTorch cannot verify a tree of drafts. This adds that."""

import torch


def _attend_to_tree(backend, q, k, v, layer, batch):
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc

    backend.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), k, v)
    cache, drafts = backend.kv_layers.read(layer.layer_id), batch.spec_info.draft_token_num
    trees = batch.spec_info.custom_mask.view(-1, drafts, drafts)
    queries = q.view(-1, drafts, layer.tp_q_head_num, layer.qk_head_dim)
    results = []
    for place, cached, tree, query in zip(
        batch.req_pool_indices, batch.seq_lens.tolist(), trees, queries, strict=True
    ):
        slots = backend.req_to_token_pool.req_to_token[place, : cached + drafts]
        heads = (one.transpose(0, 1) for one in (query, cache.key()[slots], cache.value()[slots]))
        mask = torch.cat([tree.new_ones(drafts, cached), tree], 1)
        result = torch.nn.functional.scaled_dot_product_attention(
            *heads, mask, scale=layer.scaling, enable_gqa=True
        )
        results.append(result.transpose(0, 1).flatten(1))
    return torch.cat(results)


def _extend(usual, backend, q, k, v, layer, batch, *rest, **named):
    if batch.forward_mode.is_target_verify():
        return _attend_to_tree(backend, q, k, v, layer, batch)
    return usual(backend, q, k, v, layer, batch, *rest, **named)


def register():
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import eagle
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    cache_move._is_cpu = eagle._is_cpu = False  # so that they take their Triton kernels
    backend = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    HookRegistry.register(f"{backend}.forward_extend", _extend, HookType.AROUND)
