#pragma once

#include <vector>

#include "engine/head_groups.hpp"
#include "engine/ops.hpp"
#include "engine/precision.hpp"

// How attention is spread over a GPU. It needs no CUDA.
namespace lockstep::cuda {

using engine::HeadPair;

// A query is one head of one row. A block takes a tile of a group's queries, which read the same KV
// head, and one split of the keys.
struct AttentionPlan {
  static constexpr unsigned narrow_tile = 4;
  static constexpr unsigned wide_tile = 32;
  static constexpr unsigned tensor_core_tile = 64;
  static constexpr unsigned chunk_keys = 32;  // that a block holds at a time, off tensor cores

  unsigned group_heads = 1;
  unsigned groups = 1;
  unsigned tile_queries = narrow_tile;
  unsigned tiles = 1;
  unsigned first_key = 0;
  unsigned split_keys = 0;
  unsigned splits = 1;
  // For each query and split: its weighted values, its highest score and its total weight.
  size_t partial_floats = 0;

  bool uses_tensor_cores() const { return tile_queries == tensor_core_tile; }
};

// Also lists the heads, group by group.
AttentionPlan plan_attention(const engine::Attention& op, Precision precision,
                             size_t multiprocessors, std::vector<HeadPair>& heads);

}  // namespace lockstep::cuda
