"""Stands in for SGLang's compiled kernels, whose names it imports even where it calls none."""

from sgl_kernel import speculative

assign_extend_cache_locs_cpu = speculative.slots_between
assign_req_to_token_pool_cpu = speculative.assign_slots
verify_tree_greedy_cpu = speculative.verify_tree_greedy


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **_named):
        raise NotImplementedError(f"the tests have no sgl_kernel.{name}")

    return missing
