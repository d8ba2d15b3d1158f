#include "engine/workspace.hpp"

#include <algorithm>

namespace lockstep::engine {

Workspace::Workspace(const ModelConfig& config, const SessionLimits& limits, Backend& backend)
    : cache(config, limits, backend),
      last_logits(limits.sequences, std::vector<float>(config.vocab)),
      sequences(limits.step_rows),
      positions(limits.step_rows),
      visible(limits.step_rows),
      rotation(make_rotation(config.rope, config.rotated() / 2)),
      window_rotation(
          make_rotation(config.window_rope.value_or(config.rope), config.rotated() / 2)) {
  const size_t rows = limits.step_rows;
  for (Rows* buffer : {&stream, &normed, &branch}) arena.plan(*buffer, rows, config.hidden);
  for (Rows* buffer : {&q, &context}) arena.plan(*buffer, rows, config.q_width());
  for (Rows* buffer : {&k, &v}) arena.plan(*buffer, rows, config.kv_width());
  for (Rows* buffer : {&gate, &up}) arena.plan(*buffer, rows, config.ffn);
  for (Rows* buffer : {&scores, &probs}) {
    arena.plan(*buffer, limits.attention_weights ? rows : 0, config.heads * limits.context);
  }
  arena.plan(logits, std::min(rows, logit_rows), config.vocab);
  arena.commit(backend);
  backend.prepare({rows, std::max({config.hidden, config.q_width(), config.ffn}), limits.context,
                   config.head_dim});

  for (size_t head = 0; head < config.heads; ++head) {
    kv_head_of.push_back(head / (config.heads / config.kv_heads));
  }
}

}  // namespace lockstep::engine
