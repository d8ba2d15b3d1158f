#pragma once

#include <algorithm>

#include "engine/avx/kernels/vector_math.hpp"
#include "engine/ops.hpp"

namespace lockstep::avx::LOCKSTEP_ISA {

// Turns scores into probabilities, in place.
LOCKSTEP_SIMD void softmax(float* scores, size_t count) {
  const float highest = *std::max_element(scores, scores + count);
  Vec totals{};
  for (size_t i = 0; i < count; i += lanes) {
    store(scores + i, exp(load(scores + i, count - i) - highest), count - i);
    totals += load(scores + i, count - i);
  }
  const float scale = 1 / sum(totals);
  for (size_t i = 0; i < count; ++i) scores[i] *= scale;
}

// Vectors * lanes columns of the probability-weighted sum of value rows.
template <size_t Vectors>
LOCKSTEP_SIMD void mix_values(std::span<const float> probs, const float* values, size_t stride,
                              float* out) {
  std::array<Vec, Vectors> sums{};
  for (const float probability : probs) {
    for (size_t v = 0; v < Vectors; ++v)
      sums[v] = fma(splat(probability), load(values + v * lanes), sums[v]);
    values += stride;
  }
  for (size_t v = 0; v < Vectors; ++v) store(out + v * lanes, sums[v]);
}

// Copies one head's scores or probabilities to where an observer sees them.
inline void expose(const engine::Attention& op, engine::Rows target, size_t row, size_t head,
                   const float* weights) {
  if (target.count == 0) return;
  const size_t slots = target.width / op.kv_head_of.size();
  const engine::KeyRange visible = op.visible[row];
  float* out = target.row(row) + head * slots;
  std::fill_n(out, slots, 0.0F);
  std::copy_n(weights, std::min(visible.end, slots) - visible.begin, out + visible.begin);
}

LOCKSTEP_SIMD void attention(const engine::Attention& op, engine::Rows key_rows,
                             engine::Rows value_rows, size_t row, size_t head, float* scratch) {
  const size_t size = op.head_dim;
  const size_t stride = key_rows.width;
  const engine::KeyRange visible = op.visible[row];
  const std::span weights(scratch, visible.end - visible.begin);
  const float* query = op.queries.row(row) + head * size;
  const float* keys = key_rows.row(visible.begin) + op.kv_head_of[head] * size;
  const float* values = value_rows.row(visible.begin) + op.kv_head_of[head] * size;

  for (size_t j = 0; j < weights.size(); ++j)
    weights[j] = op.scale * dot(query, keys + j * stride, size);
  if (op.cap != 0) soft_cap(scratch, weights.size(), op.cap);
  expose(op, op.scores, row, head, scratch);
  softmax(scratch, weights.size());
  expose(op, op.probs, row, head, scratch);

  float* out = op.out.row(row) + head * size;
  size_t i = 0;
  for (; i + 4 * lanes <= size; i += 4 * lanes) mix_values<4>(weights, values + i, stride, out + i);
  for (; i + lanes <= size; i += lanes) mix_values<1>(weights, values + i, stride, out + i);
  for (; i < size; ++i) {
    float total = 0;
    for (size_t j = 0; j < weights.size(); ++j) total += weights[j] * values[j * stride + i];
    out[i] = total;
  }
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
