#pragma once

#include <algorithm>
#include <cmath>

#include "engine/avx/kernels/cache_chunks.hpp"

// Attention for one query, with vectors along the head. It suits decode where heads share no keys.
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

// Adds to Vectors * lanes columns of the probability-weighted sum of value rows.
template <size_t Vectors>
LOCKSTEP_SIMD void mix_values(std::span<const float> probs, const float* values, size_t stride,
                              float* out) {
  std::array<Vec, Vectors> sums{};
  for (const float probability : probs) {
    for (size_t v = 0; v < Vectors; ++v)
      sums[v] = fma(splat(probability), load(values + v * lanes), sums[v]);
    values += stride;
  }
  for (size_t v = 0; v < Vectors; ++v) store(out + v * lanes, load(out + v * lanes) + sums[v]);
}

LOCKSTEP_SIMD void add_values(std::span<const float> probs, Chunk values, size_t size, float* out) {
  size_t i = 0;
  for (; i + 4 * lanes <= size; i += 4 * lanes)
    mix_values<4>(probs, values.data + i, values.stride, out + i);
  for (; i + lanes <= size; i += lanes)
    mix_values<1>(probs, values.data + i, values.stride, out + i);
  for (; i < size; ++i) {
    float total = 0;
    for (size_t j = 0; j < probs.size(); ++j) total += probs[j] * values[j][i];
    out[i] += total;
  }
}

// Copies one query's scores or probabilities to where an observer sees them.
inline void expose(const engine::Attention& op, engine::Rows target, Query query,
                   const float* weights) {
  if (target.count == 0) return;
  const size_t slots = target.width / op.kv_head_of.size();
  const engine::KeyRange visible = op.visible[query.row];
  float* out = target.row(query.row) + query.head * slots;
  std::fill_n(out, slots, 0.0F);
  std::copy_n(weights, std::min(visible.end, slots) - visible.begin, out + visible.begin);
}

// Leaves the query's probabilities in `weights`.
LOCKSTEP_SIMD void weigh_keys(const engine::Attention& op, Query query, float* weights,
                              float* scratch) {
  const size_t size = op.head_dim;
  const auto [begin, end] = op.visible[query.row];
  const float* own = op.queries.row(query.row) + query.head * size;
  for (size_t first = begin; first < end; first += chunk_keys) {
    const size_t count = std::min(chunk_keys, end - first);
    const Chunk keys = read_chunk(op.keys, {first, first + count}, op.kv_head_of[query.head] * size,
                                  size, scratch);
    for (size_t j = 0; j < count; ++j)
      weights[first - begin + j] = op.scale * dot(own, keys[j], size);
  }
  if (op.cap != 0) soft_cap(weights, end - begin, op.cap);
  expose(op, op.scores, query, weights);
  softmax(weights, end - begin);
  expose(op, op.probs, query, weights);
}

LOCKSTEP_SIMD void attend_alone(const engine::Attention& op, Query query, float* scratch) {
  const size_t size = op.head_dim;
  const auto [begin, end] = op.visible[query.row];
  float* weights = scratch + chunk_keys * chunk_stride(size);
  weigh_keys(op, query, weights, scratch);
  float* out = op.out.row(query.row) + query.head * size;
  std::fill_n(out, size, 0.0F);
  for (size_t first = begin; first < end; first += chunk_keys) {
    const size_t count = std::min(chunk_keys, end - first);
    add_values({weights + (first - begin), count},
               read_chunk(op.values, {first, first + count}, op.kv_head_of[query.head] * size, size,
                          scratch),
               size, out);
  }
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
