#pragma once

#include <vector>

#include "engine/head_groups.hpp"
#include "engine/ops.hpp"
#include "model/precision.hpp"

// How attention is spread over a GPU. It needs no CUDA.
namespace lockstep::cuda {

using engine::HeadPair;

// A query is one head of one row. A block takes a tile of a group's queries, which read the same KV
// head, and one split of the keys.
struct AttentionPlan {
  static constexpr unsigned narrow_tile = 4;
  static constexpr unsigned wide_tile = 32;
  static constexpr unsigned tensor_core_tile = 64;
  static constexpr unsigned chunk_keys = 32;     // that a block holds at a time, off tensor cores
  static constexpr unsigned slab_columns = 128;  // of those keys' heads, that it holds at a time
  // In fours of floats. The padding puts the same column of neighbouring keys in different banks.
  static constexpr unsigned slab_stride = slab_columns / 4 + 1;

  unsigned group_heads = 1;
  unsigned groups = 1;
  unsigned tile_queries = narrow_tile;
  unsigned tiles = 1;
  unsigned first_key = 0;
  unsigned split_keys = 0;
  unsigned splits = 1;
  // For each query and split: its weighted values, its highest score and its total weight.
  size_t partial_floats = 0;
  size_t shared_bytes = 0;  // for a block, off tensor cores

  bool uses_tensor_cores() const { return tile_queries == tensor_core_tile; }
};

struct DeviceLimits {
  size_t multiprocessors = 0;
  size_t shared_bytes = 0;        // for one block
  bool has_tensor_cores = false;  // of the kind that the kernel uses
};

// Also lists the heads, group by group.
AttentionPlan plan_attention(const engine::Attention& op, Precision precision,
                             const DeviceLimits& device, std::vector<HeadPair>& heads);

}  // namespace lockstep::cuda
