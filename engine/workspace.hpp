#pragma once

#include <vector>

#include "engine/arena.hpp"
#include "engine/kv_cache.hpp"
#include "engine/rope.hpp"

namespace lockstep::engine {

// Everything that a forward pass writes to.
struct Workspace {
  Workspace(const ModelConfig& config, const SessionLimits& limits, Backend& backend);

  static double arena_bytes(const ModelConfig& config, const SessionLimits& limits);

  Arena arena;
  KvCache cache;
  Rows stream;   // step_rows x hidden: the residual stream
  Rows normed;   // step_rows x hidden
  Rows branch;   // step_rows x hidden: what a block adds to the stream
  Rows q;        // step_rows x q_width
  Rows k;        // step_rows x kv_width
  Rows v;        // step_rows x kv_width
  Rows context;  // step_rows x q_width
  Rows scores;   // step_rows x (heads * context), or empty
  Rows probs;    // like scores
  Rows gate;     // step_rows x ffn
  Rows up;       // step_rows x ffn
  Rows logits;   // min(step_rows, logit_rows) x vocab

  std::vector<std::vector<float>> last_logits;  // sequences x vocab
  std::vector<size_t> sequences;                // step_rows
  std::vector<int32_t> positions;               // step_rows
  std::vector<KeyRange> visible;                // step_rows
  std::vector<size_t> kv_head_of;               // heads
  Rotation rotation;
  Rotation window_rotation;

  // Logits are wide, so a long step computes them a part at a time.
  static constexpr size_t logit_rows = 128;
};

}  // namespace lockstep::engine
