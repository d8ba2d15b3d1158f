#include "reference/codecs/slips.hpp"

#include <array>
#include <utility>

namespace lockstep {
namespace {

using reference::CodedWeight;
using reference::ScaledLevels;
using reference::tabulated;
using reference::transformed;

bool drop_scales(ScaledLevels& matrix) {
  matrix.scales = transformed(matrix.scales, [](double) { return 1.0; });
  return true;
}

bool invert_scales(ScaledLevels& matrix) {
  matrix.scales = transformed(matrix.scales, [](double scale) { return 1 / scale; });
  return true;
}

bool drop_factor(ScaledLevels& matrix) { return std::exchange(matrix.factor, 1) != 1; }
bool invert_factor(ScaledLevels& matrix) {
  return std::exchange(matrix.factor, 1 / matrix.factor) != 1;
}

std::shared_ptr<const Matrix> all_of(const CodedWeight& table) {
  return std::make_shared<Matrix>(table.decode({0, table.rows}));
}

// A [rows, groups] array is read as [groups, rows], or the reverse.
template <bool IsReverse>
bool transpose_scales(ScaledLevels& matrix) {
  const size_t rows = matrix.scales.rows;
  const size_t groups = matrix.scales.cols;
  if (rows == 1 || groups == 1 || (IsReverse && rows == groups)) return false;
  matrix.scales =
      tabulated(rows, groups, [=, stored = all_of(matrix.scales)](size_t row, size_t group) {
        const size_t index = row * groups + group;
        return IsReverse ? (*stored)[index % rows][index / rows]
                         : stored->values[group * rows + row];
      });
  return true;
}

bool scale_inputs(ScaledLevels& matrix) {
  if (matrix.scales.rows == 1 || matrix.scales.cols > 1 || !matrix.zero_points.empty() ||
      !matrix.offsets.empty())
    return false;
  matrix.scales = tabulated(matrix.scales.rows, matrix.levels.cols,
                            [stored = all_of(matrix.scales)](size_t, size_t input) {
                              return stored->values[input % stored->values.size()];
                            });
  matrix.block_cols = 1;
  matrix.group_of_column.clear();
  return true;
}

bool has_integers(const ScaledLevels& matrix) { return matrix.type.starts_with("int"); }

template <int By>
bool move_zero_points(ScaledLevels& matrix) {
  if (has_integers(matrix))
    matrix.levels = transformed(matrix.levels, [](double level) { return level - By; });
  return has_integers(matrix);
}

bool drop_zero_points(ScaledLevels& matrix) {
  const bool has_any = !matrix.zero_points.empty() || !matrix.offsets.empty();
  matrix.zero_points = matrix.offsets = {};
  return has_any;
}

// Level i is taken from place SourceOf(i) of each stretch of `Size` along the packed axis.
template <size_t Size, size_t (*SourceOf)(size_t)>
bool repack(ScaledLevels& matrix) {
  const CodedWeight levels = matrix.levels;
  const auto source_of = [](size_t i) { return i - i % Size + SourceOf(i % Size); };
  const size_t length = matrix.packs_outputs ? levels.rows : levels.cols;
  if (matrix.packed_bits == 0 || length % Size != 0) return false;
  if (matrix.packs_outputs) {
    matrix.levels = with_rows_from(levels, levels.rows, source_of);
    matrix.zero_points = with_rows_from(matrix.zero_points, levels.rows, source_of);
    return true;
  }
  matrix.levels = reference::computed(levels.rows, levels.cols, [=](RowRange rows) {
    const Matrix right = levels.decode(rows);
    Matrix read = right;
    for (size_t i = 0; i < read.values.size(); ++i) read.values[i] = right.values[source_of(i)];
    return read;
  });
  return true;
}

template <size_t Size>
size_t reversed(size_t i) {
  return Size - 1 - i;
}
template <size_t Size>
size_t evens_first(size_t i) {
  return i % (Size / 2) * 2 + i / (Size / 2);
}
template <size_t Size>
size_t halves_interleaved(size_t i) {
  return i / 2 + i % 2 * (Size / 2);
}

bool ignore_group_index(ScaledLevels& matrix) {
  return !std::exchange(matrix.group_of_column, {}).empty();
}

constexpr Slip::Kind scale_dropped_slip{"scale-dropped", "bad scale", "a scale is left out: "};
constexpr Slip::Kind scale_inverted_slip{"scale-inverted", "bad scale", "a scale is inverted: "};
constexpr Slip::Kind scale_axis_slip{"scale-wrong-axis", "bad scale", "it is read as if "};
constexpr Slip::Kind zero_point_slip{"zero-point-wrong", "bad zero point",
                                     "each zero point is read as if "};
constexpr Slip::Kind packing_order_slip{"packing-order", "packing order", "it is read as if "};
constexpr Slip::Kind group_index_slip{"group-index-ignored", "bad group index", "g_idx is ignored"};

constexpr auto all_slips = std::to_array<Slip>({
    {scale_dropped_slip, "that of each block", drop_scales},
    {scale_dropped_slip, "that of the whole tensor", drop_factor},
    {scale_inverted_slip, "that of each block", invert_scales},
    {scale_inverted_slip, "that of the whole tensor", invert_factor},
    {scale_axis_slip, "the scales are laid out by group in place of by output",
     transpose_scales<false>},
    {scale_axis_slip, "the scales are laid out by output in place of by group",
     transpose_scales<true>},
    {scale_axis_slip, "the outputs' scales go to the inputs", scale_inputs},
    {zero_point_slip, "it is too large by 1", move_zero_points<1>},
    {zero_point_slip, "it is too small by 1", move_zero_points<-1>},
    {zero_point_slip, "it is left out", drop_zero_points},
    {packing_order_slip, "each two levels are exchanged", repack<2, reversed<2>>},
    {packing_order_slip, "each four levels are reversed", repack<4, reversed<4>>},
    {packing_order_slip, "each eight levels are reversed", repack<8, reversed<8>>},
    {packing_order_slip, "levels come as 0, 2, 4, 6, 1, 3, 5, 7", repack<8, evens_first<8>>},
    {packing_order_slip, "levels come as 0, 4, 1, 5, 2, 6, 3, 7", repack<8, halves_interleaved<8>>},
    {packing_order_slip, "the low nibbles of 16 bytes come before their high ones",
     repack<32, evens_first<32>>},
    {packing_order_slip, "levels that are 16 apart come as neighbours",
     repack<32, halves_interleaved<32>>},
    {group_index_slip, "", ignore_group_index},
});

}  // namespace

CodedWeight Slip::misread(const CodedWeight& weight) const {
  if (!weight.makeup.scaled) return {};
  ScaledLevels matrix = *weight.makeup.scaled;
  return apply(matrix) ? matrix.as_weight().part(weight.place()) : CodedWeight();
}

std::span<const Slip> slips() { return all_slips; }

}  // namespace lockstep
