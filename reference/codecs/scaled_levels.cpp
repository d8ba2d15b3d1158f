#include "reference/codecs/scaled_levels.hpp"

namespace lockstep::reference {
namespace {

// Calls change(value, that of its block) for each of the values.
template <typename Change>
void with_blocks(const ScaledLevels& of, const CodedWeight& by_block, Matrix& values,
                 const Change& change) {
  if (by_block.empty() || values.values.empty()) return;
  const Matrix blocks = by_block.decode(
      {of.block_row_of(values.rows.begin), of.block_row_of(values.rows.end - 1) + 1});
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    const auto own = values[row];
    const auto block = blocks[of.block_row_of(row)];
    for (size_t i = 0; i < of.group_of_column.size(); ++i)
      change(own[i], block[of.group_of_column[i]]);
    for (size_t group = 0; of.group_of_column.empty() && group < block.size(); ++group) {
      const size_t end = std::min((group + 1) * of.block_cols, own.size());
      for (size_t i = group * of.block_cols; i < end; ++i) change(own[i], block[group]);
    }
  }
}

}  // namespace

size_t ScaledLevels::block_row_of(size_t row) const {
  const size_t height = matrix_rows > 0 ? matrix_rows : levels.rows;
  return row / height * parts_of(height, block_rows) + row % height / block_rows;
}

Matrix ScaledLevels::decode(RowRange rows) const {
  Matrix values = levels.decode(rows);
  with_blocks(*this, zero_points, values, [](double& value, double zero) { value -= zero; });
  with_blocks(*this, scales, values,
              [common = factor](double& value, double scale) { value *= common * scale; });
  with_blocks(*this, offsets, values, [](double& value, double offset) { value += offset; });
  for (size_t i = 0; !column_factors.empty() && i < values.values.size(); ++i)
    values.values[i] *= column_factors[i % values.cols];
  return values;
}

Matrix ScaledLevels::spread_over(const CodedWeight& by_block, RowRange rows) const {
  Matrix values(rows, levels.cols);
  with_blocks(*this, by_block, values, [](double& value, double own) { value = own; });
  return values;
}

CodedWeight ScaledLevels::as_weight() const {
  const auto own = std::make_shared<const ScaledLevels>(*this);
  CodedWeight weight =
      computed(levels.rows, levels.cols, [own](RowRange rows) { return own->decode(rows); });
  weight.makeup.scaled = own;
  return weight;
}

}  // namespace lockstep::reference
