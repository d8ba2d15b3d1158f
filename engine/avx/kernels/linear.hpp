#pragma once

#include <algorithm>

#include "engine/avx/kernels.hpp"
#include "engine/avx/kernels/weight_rows.hpp"

namespace lockstep::avx::LOCKSTEP_ISA {

// Vectors run across input rows and weights are broadcast, so weights need no transposing.
inline constexpr size_t packed_rows = 2 * lanes;
static_assert(panel_outputs % tile_outputs == 0 && panel_rows % packed_rows == 0);

inline void linear_direct(const engine::Linear& op, size_t first, size_t last) {
  const auto multiply = row_functions(op.weight.type).multiply;
  const size_t row_bytes = op.weight.row_bytes();
  const size_t gap = parts_of(last - first, row_streams);
  for (size_t output = first; output < first + gap; ++output) {
    // Streams that have run out repeat the last output.
    const auto output_of = [&](size_t stream) { return std::min(output + stream * gap, last - 1); };
    StreamRows rows;
    for (size_t stream = 0; stream < row_streams; ++stream)
      rows[stream] = op.weight.data + output_of(stream) * row_bytes;
    for (size_t row = 0; row < op.in.count; ++row) {
      const StreamSums sums = multiply(rows, op.in.width, op.in.row(row));
      for (size_t stream = 0; stream < row_streams; ++stream)
        op.out.row(row)[output_of(stream)] = sums[stream];
    }
  }
}

LOCKSTEP_SIMD void pack(engine::Rows in, float* packed) {
  for (size_t input = 0; input < in.width; ++input, packed += packed_rows) {
    for (size_t row = 0; row < packed_rows; ++row)
      packed[row] = row < in.count ? in.row(row)[input] : 0;
  }
}

// Adds to sums[output][row] for tile_outputs outputs and Vectors * lanes rows.
template <size_t Vectors>
LOCKSTEP_SIMD void multiply_tile(const float* packed, const float* weights, size_t depth,
                                 float* sums) {
  std::array<std::array<Vec, Vectors>, tile_outputs> tile{};
  for (size_t input = 0; input < depth; ++input, packed += packed_rows) {
    std::array<Vec, Vectors> x;
    for (size_t v = 0; v < Vectors; ++v) x[v] = load(packed + v * lanes);
#pragma GCC unroll 16
    for (size_t output = 0; output < tile_outputs; ++output) {
      const Vec weight = splat(weights[output * panel_stride + input]);
      for (size_t v = 0; v < Vectors; ++v) tile[output][v] = fma(x[v], weight, tile[output][v]);
    }
  }
#pragma GCC unroll 16
  for (size_t output = 0; output < tile_outputs; ++output) {
    for (size_t v = 0; v < Vectors; ++v) {
      float* at = sums + output * packed_rows + v * lanes;
      store(at, load(at) + tile[output][v]);
    }
  }
}

LOCKSTEP_SIMD void linear_panel(const engine::Linear& op, const float* packed, size_t first,
                                float* scratch) {
  const size_t outputs = std::min(panel_outputs, op.weight.rows - first);
  const size_t rows = op.in.count;
  const size_t groups = (rows + packed_rows - 1) / packed_rows;
  float* weights = scratch;                              // panel_outputs x panel_stride
  float* sums = scratch + panel_outputs * panel_stride;  // groups x panel_outputs x packed_rows
  std::fill(weights + outputs * panel_stride, sums + groups * panel_outputs * packed_rows, 0.0F);

  const auto decode_row = row_functions(op.weight.type).decode;
  const size_t row_bytes = op.weight.row_bytes();
  for (size_t start = 0; start < op.in.width; start += panel_depth) {
    const size_t depth = std::min(panel_depth, op.in.width - start);
    const std::byte* stored = op.weight.data + first * row_bytes + bytes_for(op.weight.type, start);
    for (size_t output = 0; output < outputs; ++output) {
      decode_row(stored + output * row_bytes, depth, weights + output * panel_stride);
    }
    for (size_t group = 0; group < groups; ++group) {
      const float* x = packed + (group * op.in.width + start) * packed_rows;
      const auto multiply =
          rows - group * packed_rows > lanes ? multiply_tile<2> : multiply_tile<1>;
      for (size_t output = 0; output < outputs; output += tile_outputs) {
        multiply(x, weights + output * panel_stride, depth,
                 sums + (group * panel_outputs + output) * packed_rows);
      }
    }
  }

  for (size_t row = 0; row < rows; ++row) {
    const float* from = sums + row / packed_rows * panel_outputs * packed_rows + row % packed_rows;
    float* to = op.out.row(row) + first;
    for (size_t output = 0; output < outputs; ++output) to[output] = from[output * packed_rows];
  }
}

LOCKSTEP_SIMD void bias_and_cap(const engine::Linear& op, size_t row, float* scratch) {
  float* out = op.out.row(row);
  if (!op.bias.empty()) {
    decode(op.bias, 0, scratch);
    for (size_t i = 0; i < op.out.width; ++i) out[i] += scratch[i];
  }
  if (op.cap != 0) soft_cap(out, op.out.width, op.cap);
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
