#include "engine/workspace.hpp"

#include <algorithm>

namespace lockstep::engine {

namespace {

// Calls visit(member, rows, width) for each buffer in the arena.
template <typename Visit>
void for_each_buffer(const ModelConfig& config, const SessionLimits& limits, const Visit& visit) {
  using W = Workspace;
  const size_t rows = limits.step_rows;
  for (const auto buffer : {&W::stream, &W::normed, &W::branch}) visit(buffer, rows, config.hidden);
  for (const auto buffer : {&W::q, &W::context}) visit(buffer, rows, config.q_width());
  for (const auto buffer : {&W::k, &W::v}) visit(buffer, rows, config.kv_width());
  for (const auto buffer : {&W::gate, &W::up}) visit(buffer, rows, config.ffn);
  for (const auto buffer : {&W::scores, &W::probs})
    visit(buffer, limits.attention_weights ? rows : 0, config.heads * limits.context);
  visit(&W::logits, std::min(rows, W::logit_rows), config.vocab);
}

}  // namespace

double Workspace::arena_bytes(const ModelConfig& config, const SessionLimits& limits) {
  double bytes = 0;
  for_each_buffer(config, limits, [&](Rows Workspace::* /*buffer*/, size_t rows, size_t width) {
    bytes += static_cast<double>(rows) * static_cast<double>(width) * sizeof(float);
  });
  return bytes;
}

Workspace::Workspace(const ModelConfig& config, const SessionLimits& limits, Backend& backend)
    : cache(config, limits, backend),
      last_logits(limits.sequences, std::vector<float>(config.vocab)),
      sequences(limits.step_rows),
      positions(limits.step_rows),
      visible(limits.step_rows),
      rotation(make_rotation(config.rope, config.rotated() / 2)),
      window_rotation(
          make_rotation(config.window_rope.value_or(config.rope), config.rotated() / 2)) {
  for_each_buffer(config, limits, [&](Rows Workspace::*buffer, size_t rows, size_t width) {
    arena.plan(this->*buffer, rows, width);
  });
  arena.commit(backend);
  backend.prepare({limits.step_rows, std::max({config.hidden, config.q_width(), config.ffn}),
                   limits.context, config.head_dim});

  for (size_t head = 0; head < config.heads; ++head) {
    kv_head_of.push_back(head / (config.heads / config.kv_heads));
  }
}

}  // namespace lockstep::engine
