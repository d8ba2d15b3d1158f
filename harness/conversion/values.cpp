#include "harness/conversion/values.hpp"

#include <fmt/format.h>

#include <numeric>

#include "reference/codecs/slips.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;
using reference::ScaledLevels;

// Enough rows to try a reason on: more than one head.
constexpr size_t sample_rows = 512;

// Never from the stored scales, or a scale that is far too large would excuse itself.
Fineness fineness_of(const CodedWeight& stored, const CodedWeight& source) {
  if (const auto& update = stored.makeup.update) return fineness_of(update->base, source);
  Fineness type = stored.stored_type().value_or(WeightType::F32);
  const ScaledLevels* scaled = stored.makeup.scaled.get();
  if (scaled == nullptr) return type;
  type.name = scaled->type;
  type.bits = scaled->bits;
  if (scaled->spacing == ScaledLevels::Spacing::Float) return type;
  type.group = scaled->group_of_column.empty() ? scaled->block_cols : stored.cols;
  if (scaled->block_rows > 1) type.largest = source.range().size();
  return type;
}

// A quantiser that has scaled the columns has its steps in the scaled values.
CodedWeight as_quantised(CodedWeight values, const CodedWeight& stored) {
  const auto scaled = stored.makeup.scaled;
  if (!scaled || scaled->column_factors.size() != values.cols) return values;
  return reference::computed(values.rows, values.cols, [values, scaled](RowRange rows) {
    Matrix part = values.decode(rows);
    for (size_t i = 0; i < part.values.size(); ++i)
      part.values[i] /= scaled->column_factors[i % part.cols];
    return part;
  });
}

// B's row with the best factor, or the best offset, taken out of each block.
std::vector<double> refitted(std::span<const double> a, std::vector<double> b,
                             const ScaledLevels& blocks, bool by_factor) {
  const auto block_of = [&](size_t i) {
    return blocks.group_of_column.empty() ? i / blocks.block_cols : blocks.group_of_column[i];
  };
  std::vector<double> above(blocks.scales.cols);
  std::vector<double> below(above.size());
  for (size_t i = 0; i < b.size(); ++i) {
    above[block_of(i)] += by_factor ? a[i] * b[i] : a[i] - b[i];
    below[block_of(i)] += by_factor ? b[i] * b[i] : 1;
  }
  for (size_t i = 0; i < b.size(); ++i) {
    const double best = below[block_of(i)] > 0 ? above[block_of(i)] / below[block_of(i)] : 0;
    b[i] = by_factor ? b[i] * best : b[i] + best;
  }
  return b;
}

}  // namespace

ValuePair::ValuePair(CodedWeight of_a, CodedWeight of_b, const CodedWeight& stored_a,
                     const CodedWeight& stored_b, double offset)
    : a(as_quantised(std::move(of_a), stored_b)),
      b(as_quantised(std::move(of_b), stored_b)),
      a_type(fineness_of(stored_a, a)),
      b_type(fineness_of(stored_b, a)),
      offset_(offset) {}

bool ValuePair::sample_agrees(const CodedWeight& as_a, const CodedWeight& as_b) const {
  WeightFit fit(a.rows == 1 ? 1 : 0);
  for (size_t row = 0; row < std::min({sample_rows, as_a.rows, as_b.rows}); ++row)
    fit.add(as_a.row(row), a_type, as_b.row(row), b_type);
  return fit.agrees();
}

std::optional<Reason> ValuePair::reason_in_parts(const std::vector<size_t>& wrong_rows) const {
  if (!b.makeup.scaled) return std::nullopt;
  std::vector<size_t> rows = wrong_rows;
  rows.resize(std::min(rows.empty() ? b.rows : rows.size(), sample_rows));
  if (wrong_rows.empty()) std::iota(rows.begin(), rows.end(), 0);
  const auto agrees = [&](const auto& row_of_b) {
    WeightFit fit;
    for (const size_t row : rows) fit.add(a.row(row), a_type, row_of_b(row), b_type);
    return fit.agrees() && !fit.is_scaled();
  };
  for (const Slip& slip : slips()) {
    const CodedWeight read = slip.misread(b);
    if (!read.empty() && agrees([&](size_t row) { return read.row(row); }) &&
        sample_agrees(a, read))
      return Reason{std::string(slip.kind.in_a_file),
                    fmt::format("B agrees if {}{}", slip.kind.remedy, slip.detail)};
  }
  for (const bool by_factor : {true, false}) {
    if (!agrees([&](size_t row) {
          return refitted(a.row(row), b.row(row), *b.makeup.scaled, by_factor);
        }))
      continue;
    return Reason{
        by_factor ? "bad scale" : "bad zero point",
        fmt::format("B agrees with another for each block, from row {} on", rows.front())};
  }
  return std::nullopt;
}

void ValuePair::Result::add_to(reports::ModelComparison& comparison,
                               const std::string& tensor) const {
  ++comparison.compared_tensors;
  if (difference) {
    comparison.differences.push_back({"tensor", tensor, difference->name, difference->detail});
  } else if (ratio > comparison.closest_ratio) {
    comparison.closest_ratio = ratio;
    comparison.closest_tensor = tensor;
  }
}

ValuePair::Result ValuePair::compare(
    const reference::Compute& compute,
    const std::function<std::optional<Reason>()>& own_reason) const {
  std::vector<WeightFit> rows(std::min(a.rows, b.rows), WeightFit(offset_));
  compute.for_each_tile(rows.size(), [&](RowRange tile) {
    const Matrix of_a = a.decode(tile);
    const Matrix of_b = b.decode(tile);
    for (size_t row = tile.begin; row < tile.end; ++row)
      rows[row].add(of_a[row], a_type, of_b[row], b_type);
  });
  WeightFit whole;
  double worst_row = 0;
  std::vector<size_t> wrong_rows;
  for (size_t row = 0; row < rows.size(); ++row) {
    whole.add(rows[row]);
    worst_row = std::max(worst_row, rows[row].ratio());
    if (!(rows[row].ratio() <= WeightFit::row_limit)) wrong_rows.push_back(row);
  }
  if (whole.agrees() && wrong_rows.empty() && !whole.is_scaled())
    return {std::max(whole.ratio(), worst_row / WeightFit::row_limit)};

  if (const auto reason = own_reason ? own_reason() : std::nullopt) return {0, reason};
  if (const auto reason = reason_in_parts(wrong_rows)) return {0, reason};
  if (whole.is_scaled() &&
      sample_agrees(transformed(a, [slope = whole.slope()](double value) { return slope * value; }),
                    b))
    return {0, Reason{"scaled", fmt::format("B is {:.4g} times A", whole.slope())}};

  std::string detail =
      std::isfinite(whole.ratio())
          ? fmt::format("off by {:.2g} of its size, {:.3g} times what {} to {} allows",
                        whole.relative_error(), whole.ratio(), a_type.name, b_type.name)
          : "it holds values that are not finite, or that are not 0 where A's all are";
  if (!wrong_rows.empty() && rows.size() > 1) {
    detail += fmt::format("; {} of {} rows are far off, first row {}", wrong_rows.size(),
                          rows.size(), wrong_rows[0]);
  }
  return {0, Reason{"", detail}};
}

}  // namespace lockstep
