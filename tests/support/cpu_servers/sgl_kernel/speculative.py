"""For drafts. SGLang has most of these kernels in Triton too, which can be interpreted."""

import torch


def reconstruct_indices_from_tree_mask(*arguments):
    from sglang.kernels.ops.speculative import reconstruct_tree

    reconstruct_tree.reconstruct_indices_from_tree_mask_triton(*arguments)


def verify_tree_greedy(**named):
    from sglang.kernels.ops.speculative import spec_tree

    spelt_out = {name.replace("retrive", "retrieve"): value for name, value in named.items()}
    spec_tree.verify_tree_greedy_triton(**spelt_out)


def slots_between(requests, table, starts, ends, out, _width):
    slots = [table[one, start:end] for one, start, end in zip(requests, starts, ends, strict=True)]
    out[: sum(map(len, slots))] = torch.cat(slots)


def assign_slots(requests, table, starts, ends, slots, _width):
    shares = slots.split((ends - starts).tolist())
    for request, start, end, own in zip(requests, starts, ends, shares, strict=True):
        table[request, start:end] = own
