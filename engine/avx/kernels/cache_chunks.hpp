#pragma once

#include <algorithm>

#include "engine/avx/kernels.hpp"
#include "engine/avx/kernels/weight_rows.hpp"

namespace lockstep::avx::LOCKSTEP_ISA {

// One head's keys or values at some positions, in f32.
struct Chunk {
  const float* data;
  size_t stride;

  const float* operator[](size_t index) const { return data + index * stride; }
};

// An f32 cache is read in place. Any other is decoded into `scratch`, in the whole blocks that the
// head touches.
LOCKSTEP_SIMD Chunk read_chunk(std::span<const engine::CachePage> pages, engine::KeyRange positions,
                               size_t column, size_t head_dim, float* scratch) {
  auto page = std::ranges::upper_bound(pages, positions.begin, {}, &engine::CachePage::end);
  if (page->type == WeightType::F32)
    return {reinterpret_cast<const float*>(page->slot(positions.begin)) + column, page->width};
  const size_t lead = page->width % 32 == 0 ? column % 32 : 0;
  const size_t size = page->width % 32 == 0 ? rounded_up(lead + head_dim, 32) : head_dim;
  const size_t stride = chunk_stride(head_dim);
  float* next = scratch;
  for (size_t position = positions.begin; position < positions.end; ++page) {
    const auto decode_row = row_functions(page->type).decode;
    const size_t row_bytes = page->row_bytes();
    const size_t bytes = bytes_for(page->type, size);
    const std::byte* row = page->slot(position) + bytes_for(page->type, column - lead);
    for (; position < std::min(positions.end, page->end()); ++position, row += row_bytes) {
      prefetch(row + chunk_keys * row_bytes, bytes);
      decode_row(row, size, next);
      next += stride;
    }
  }
  return {scratch + lead, stride};
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
