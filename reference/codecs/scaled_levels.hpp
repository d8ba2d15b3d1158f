#pragma once

#include "reference/codecs/coded_weight.hpp"

namespace lockstep::reference {

// What every quantised matrix in safetensors comes to, however its parts are stored:
//     factor * scale * (level - zero point) + offset
// with one scale, zero point and offset for each block.
struct ScaledLevels {
  // How fine the levels are, for holding them to their source.
  enum class Spacing { Even, Float };

  std::string type;  // such as "int4"
  int bits = 8;      // of even levels, or of a float's significand
  Spacing spacing = Spacing::Even;
  CodedWeight levels = {};
  // These have a value for each block. The last two may be empty.
  CodedWeight scales = {};
  CodedWeight zero_points = {};
  CodedWeight offsets = {};
  double factor = 1;
  std::vector<double> column_factors = {};  // if any, the values are multiplied by them at the end

  size_t block_rows = 1;
  size_t block_cols = 1;
  size_t matrix_rows = 0;  // of each matrix, if several are stacked; blocks start again in each
  std::vector<size_t> group_of_column = {};  // if a block's columns do not lie together

  size_t packed_bits = 0;      // of each level, if several share a word
  bool packs_outputs = false;  // a word holds neighbouring rows, not columns

  // The row of `scales` that serves a row.
  size_t block_row_of(size_t row) const;
  Matrix decode(RowRange rows) const;
  // For each value, that of its block among `by_block`.
  Matrix spread_over(const CodedWeight& by_block, RowRange rows) const;
  CodedWeight as_weight() const;
};

}  // namespace lockstep::reference
