#include "cuda/attention_plan.hpp"

#include <algorithm>

namespace lockstep::cuda {
namespace {

// Tensor cores take 16-bit operands. Keys that had to be rounded for them would move the scores,
// which a fused kernel is not allowed; those that the backend computed in 16 bits need not be.
bool suits_tensor_cores(const engine::Attention& op, Precision precision) {
  if (precision != Precision::F16 && precision != Precision::Bf16) return false;
  const WeightType own = precision == Precision::F16 ? WeightType::F16 : WeightType::BF16;
  const auto is_exact = [&](const engine::CachePage& page) {
    return page.type == WeightType::F32 || page.type == own;
  };
  return (op.head_dim == 64 || op.head_dim == 128) && std::ranges::all_of(op.keys, is_exact) &&
         std::ranges::all_of(op.values, is_exact);
}

// A slab of keys or values, and for each query its own columns, its sums and a chunk's weights.
size_t shared_bytes_for(size_t queries, size_t head_dim) {
  const size_t slab = 4 * AttentionPlan::slab_stride * AttentionPlan::chunk_keys;
  return sizeof(float) *
         (slab + queries * (2 * rounded_up(head_dim, 4) + AttentionPlan::chunk_keys));
}

unsigned tile_for(const engine::Attention& op, Precision precision, const DeviceLimits& device,
                  size_t queries) {
  if (queries >= AttentionPlan::tensor_core_tile && device.has_tensor_cores &&
      suits_tensor_cores(op, precision))
    return AttentionPlan::tensor_core_tile;
  const bool wide_one_fits =
      shared_bytes_for(AttentionPlan::wide_tile, op.head_dim) <= device.shared_bytes;
  return queries >= AttentionPlan::wide_tile && wide_one_fits ? AttentionPlan::wide_tile
                                                              : AttentionPlan::narrow_tile;
}

}  // namespace

AttentionPlan plan_attention(const engine::Attention& op, Precision precision,
                             const DeviceLimits& device, std::vector<HeadPair>& heads) {
  AttentionPlan plan;
  plan.group_heads = engine::group_heads(op.kv_head_of, heads);
  plan.groups = heads.size() / plan.group_heads;
  const size_t queries = op.out.count * plan.group_heads;
  plan.tile_queries = tile_for(op, precision, device, queries);
  plan.shared_bytes = shared_bytes_for(plan.tile_queries, op.head_dim);
  plan.tiles = parts_of(queries, plan.tile_queries);

  plan.first_key = std::ranges::min(op.visible, {}, &engine::KeyRange::begin).begin;
  const size_t keys = std::ranges::max(op.visible, {}, &engine::KeyRange::end).end - plan.first_key;
  const size_t enough_blocks = 4 * device.multiprocessors;
  const size_t wanted =
      plan.uses_tensor_cores() ? 1 : std::max<size_t>(enough_blocks / plan.groups / plan.tiles, 1);
  plan.split_keys = rounded_up(parts_of(keys, wanted), AttentionPlan::chunk_keys);
  plan.splits = parts_of(keys, plan.split_keys);
  if (plan.splits > 1)
    plan.partial_floats = op.out.count * heads.size() * plan.splits * (op.head_dim + 2);
  return plan;
}

}  // namespace lockstep::cuda
