#pragma once

#include <array>

#include "engine/block_levels.hpp"

// The layouts of products in 8-bit integers.
namespace lockstep::avx {

inline constexpr size_t integer_block = 32;
// Rows that pass over a panel at a time. Their blocks stay in the second-level cache.
inline constexpr size_t integer_rows = 64;

// 32 inputs of one row, rounded as Q8_0. A product keeps them by block and then by row.
struct InputBlock {
  std::array<int32_t, integer_block / 4> quads;  // four levels each
  float scale;
  // For each run of weights: what their zero takes from the sum of levels or, as the bits of a
  // float, the sum of inputs that their minimum multiplies.
  std::array<int32_t, 2> corrections;
};

// A panel holds some outputs' weights with one output in each lane, in about as many bytes as the
// file. For each of the file's blocks it has the f16 scales and any f16 minimums. For each 32
// values in that, it has any scales and minimums of runs, a byte each, and then planes of bits: for
// each output, a word holds the same bits of several quads of levels.
struct PanelLayout {
  constexpr explicit PanelLayout(WeightType type)
      : levels(engine::level_layout(type)),
        has_minimum(levels.minimum_sign != 0),
        runs(integer_block / levels.run_values),
        parts(info(type).block_values / integer_block),
        high_bits(levels.bits > 4 ? levels.bits - 4 : 0),
        head_bytes(has_minimum ? 4 : 2),
        run_bytes(parts == 1 ? 0 : runs * head_bytes / 2),
        part_bytes(run_bytes + 4 * (4 + high_bits)) {}

  // All sizes are for one output.
  constexpr size_t bytes_for(size_t cols) const {
    return cols / integer_block / parts * (head_bytes + parts * part_bytes);
  }

  engine::LevelLayout levels;
  bool has_minimum;
  size_t runs;       // in 32 values
  size_t parts;      // of 32 values, in a block of the file
  size_t high_bits;  // above the low four
  size_t head_bytes;
  size_t run_bytes;
  size_t part_bytes;
};

// Outputs [first, first + width) of a quantised weight. Those past its end repeat the last.
void repack_panel(const Weight& weight, size_t first, size_t width, std::byte* panel);

}  // namespace lockstep::avx
