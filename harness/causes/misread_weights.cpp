#include "harness/causes/misread_weights.hpp"

#include "model/config.hpp"
#include "reference/codecs/dequantize.hpp"

namespace lockstep {
namespace {

// Where a block keeps its levels, as bytes [begin, end). Zeroing them leaves the zero point alone.
std::optional<RowRange> levels_of(WeightType type) {
  switch (type) {
    case WeightType::Q4_0: return {{2, 18}};
    case WeightType::Q4_1: return {{4, 20}};
    case WeightType::Q5_0: return {{2, 22}};
    case WeightType::Q5_1: return {{4, 24}};
    case WeightType::Q2_K: return {{16, 80}};
    case WeightType::Q3_K: return {{0, 96}};
    case WeightType::Q4_K: return {{16, 144}};
    case WeightType::Q5_K: return {{16, 176}};
    case WeightType::Q6_K: return {{0, 192}};
    default: return {};
  }
}

}  // namespace

Matrix read_transposed(const Weight& weight, RowRange rows) {
  const size_t block = info(weight.type).block_values;
  Matrix read(rows, weight.cols);
  for (size_t input = 0; input < weight.cols; ++input) {
    const size_t first = input * weight.rows + rows.begin;
    const size_t lead = first % block;
    const Weight stretch{weight.type, 1, (lead + rows.size() + block - 1) / block * block,
                         weight.data + bytes_for(weight.type, first)};
    const std::vector<double> values = reference::dequantize_row(stretch, 0);
    for (size_t i = 0; i < rows.size(); ++i) read[rows.begin + i][input] = values[lead + i];
  }
  return read;
}

// Byte j of a block of 32 holds values j and j + 16, and is taken for 2j and 2j + 1.
bool has_split_nibbles(WeightType type) {
  return info(type).block_values == 32 && info(type).bits <= 5;
}

Matrix read_nibbles_as_neighbours(const Weight& weight, RowRange rows) {
  const Matrix right = reference::dequantize(weight, rows);
  Matrix read = right;
  for (size_t i = 0; has_split_nibbles(weight.type) && i < read.values.size(); ++i)
    read.values[i - i % 32 + interleaved_index(i % 32, 32)] = right.values[i];
  return read;
}

bool has_zero_point(WeightType type) { return levels_of(type).has_value(); }

Matrix read_without_zero_point(const Weight& weight, RowRange rows) {
  Matrix read = reference::dequantize(weight, rows);
  const auto levels = levels_of(weight.type);
  if (!levels) return read;
  const auto stored =
      weight.bytes().subspan(rows.begin * weight.row_bytes(), rows.size() * weight.row_bytes());
  std::vector<std::byte> bytes(stored.begin(), stored.end());
  for (size_t block = 0; block < bytes.size(); block += info(weight.type).block_bytes)
    std::fill_n(&bytes[block + levels->begin], levels->size(), std::byte{0});
  const Matrix zero_points = reference::dequantize(
      {weight.type, rows.size(), weight.cols, bytes.data()}, {0, rows.size()});
  for (size_t i = 0; i < read.values.size(); ++i) read.values[i] -= zero_points.values[i];
  return read;
}

}  // namespace lockstep
