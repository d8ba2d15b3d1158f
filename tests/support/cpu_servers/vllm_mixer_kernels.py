"""What vLLM needs on a CPU for experts, Mamba 2 and the gated delta rule, a token at a time.

They compute in f32, and round a state only where vLLM stores it.
"""

from itertools import pairwise

import torch
from torch.nn import functional

_GATES = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def _activated(wide, name):
    if name == "relu2_no_mul":
        return wide.relu().square()
    if name == "swigluoai":
        gate, up = wide[..., ::2].clamp(max=7), wide[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = wide.chunk(2, -1)
    return _GATES[name](gate) * up


def experts(output, x, ups, downs, up_biases, down_biases, weights, ids, activation, _isa, weighed):
    def product(rows, matrices, biases, expert):
        return rows @ matrices[expert].float().T + (0 if biases is None else biases[expert])

    total = torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        rows, places = torch.nonzero(ids == expert, as_tuple=True)
        inner = _activated(product(x[rows].float(), ups, up_biases, expert), activation)
        result = product(inner.to(x.dtype).float(), downs, down_biases, expert)
        total.index_add_(0, rows, result if weighed else result * weights[rows, places, None])
    output.copy_(total)


def convolve_next(x, states, weight, bias, activation, places, *_):
    """A state holds the latest inputs, as [channels, one fewer than the kernel's taps]."""
    places = places.flatten()
    window = torch.cat([states[places], x.view(len(x), -1, 1).to(states.dtype)], -1)
    states[places] = window[..., 1:]
    out = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (functional.silu(out) if activation else out).to(x.dtype).view(x.shape)


def _mamba_step(state, x, dt, decay, b, c, skip):
    """`state` is [heads, head size, state size], and is changed in place."""
    b, c = (one.float().repeat_interleave(len(state) // len(one), 0)[:, None] for one in (b, c))
    state.mul_((dt[..., None] * decay).exp()).add_((dt * x)[..., None] * b)
    return (state * c).sum(-1) + skip * x.float()


def mamba_prefill(out, states, x, dt, decay, b, c, skip, gate, starts, chunk_states, chunk_starts):
    assert gate is None
    chunk_ending_at = (
        {}
        if chunk_states is None
        else {end: at for at, end in enumerate(chunk_starts[1:].tolist())}
    )
    for state, rows in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(*rows):
            step = dt[t, :, None], decay[:, None, None], b[t], c[t], skip[:, None]
            out[t] = _mamba_step(state, x[t], *step)
            if t + 1 in chunk_ending_at:
                chunk_states[chunk_ending_at[t + 1]] = state


def mamba_decode(
    states, x, dt, decay, b, c, skip, gate, bias, softplus, reads, writes, null, out, *_
):
    assert gate is None and softplus
    writes = reads if writes is None else writes
    for t, (read, write) in enumerate(zip(reads.flatten(), writes.flatten(), strict=True)):
        if read != null:
            state = states[read].float().clone()
            step = functional.softplus(dt[t].float() + bias), decay, b[t], c[t], skip
            out[t], states[write] = _mamba_step(state, x[t], *step), state


def delta_gates(A_log, a, b, dt_bias):
    decay = -A_log.float().exp() * functional.softplus(a.float() + dt_bias)
    return decay[None], b.float().sigmoid()[None]


def delta_rule(
    query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **call
):
    """A state is [heads, value size, key size]."""

    def of_each_head(one):
        unit = one[0].float() * torch.rsqrt(one[0].float().square().sum(-1, keepdim=True) + 1e-6)
        return unit.repeat_interleave(value.shape[2] // one.shape[2], 1)[:, :, None]

    q, k, out = of_each_head(query) / query.shape[-1] ** 0.5, of_each_head(key), value.clone()
    offsets = call.get("checkpoint_offsets")
    for request, rows in enumerate(pairwise(cu_seqlens.tolist())):
        state = initial_state[initial_state_indices[request]].float().clone()
        for t in range(*rows):
            state *= g[0, t, :, None, None].exp()
            news = beta[0, t, :, None] * (value[0, t] - (state * k[t]).sum(-1))
            state += news[..., None] * k[t]
            out[0, t] = (state * q[t]).sum(-1)
            if offsets is not None and t + 1 - rows[0] == offsets[request]:
                initial_state[call["checkpoint_slots"][request]] = state
        initial_state[initial_state_indices[request]] = state
    return out, None


def delta_decode(A_log, dt_bias, q, k, v, a, b, initial_state_source, **call):
    out, _ = delta_rule(q, k, v, *delta_gates(A_log, a, b, dt_bias), initial_state_source, **call)
    return out.transpose(0, 1)


def register():
    from vllm import _cpu_ops as ops

    ops.cpu_prepack_moe_weight = lambda weight, _isa: weight
    ops.cpu_fused_moe = experts
    ops.causal_conv1d_update_cpu_vec = convolve_next
    ops.mamba_chunk_scan_fwd_cpu = mamba_prefill
    ops.selective_state_update_cpu = mamba_decode
    ops.fused_gdn_gating_cpu = delta_gates
    ops.chunk_gated_delta_rule_cpu = delta_rule
    ops.fused_sigmoid_gating_delta_rule_update_cpu = delta_decode
