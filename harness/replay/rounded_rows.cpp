#include "harness/replay/rounded_rows.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/codecs/scheme_rounding.hpp"

namespace lockstep {
namespace {

// The orthonormal Walsh-Hadamard transform of each stretch of `size`. It is its own inverse.
void rotate(std::span<double> values, size_t size) {
  for (size_t half = 1; half < size; half *= 2) {
    for (size_t i = 0; i < values.size(); ++i) {
      if ((i & half) != 0) continue;
      const double sum = values[i] + values[i + half];
      values[i + half] = values[i] - values[i + half];
      values[i] = sum;
    }
  }
  const double scale = 1 / std::sqrt(size);
  for (double& value : values) value *= scale;
}

// Rotating back spreads each tie evenly over its stretch.
void spread(std::span<double> ties, size_t size) {
  for (size_t start = 0; start < ties.size(); start += size) {
    const auto part = ties.subspan(start, size);
    const double power = std::inner_product(part.begin(), part.end(), part.begin(), 0.0);
    std::ranges::fill(part, std::sqrt(power / static_cast<double>(size)));
  }
}

}  // namespace

RoundedRows::RoundedRows(Ensemble source, const RowRounding& rounding,
                         const reference::Compute& compute)
    : values_(std::move(source)),
      rounding_(rounding),
      is_cold_(values_.exact.rows.end),
      order_(values_.exact.cols) {
  std::iota(order_.begin(), order_.end(), 0);
  const HeadLayout& heads = rounding.heads;
  for (size_t i = 0; i < order_.size() && heads.engine != heads.replayed; ++i) {
    const size_t column = i % heads.head_dim;
    const size_t other = i - column + interleaved_index(column, heads.head_dim);
    if (heads.engine == QkOrder::Halves) {
      order_[i] = other;
    } else {
      order_[other] = i;
    }
  }
  const RowRange rows = values_.exact.rows;
  if (rounding.has_ties) ties_ = Matrix(rows, order_.size());
  if (rounding.scheme == nullptr) {
    compute.for_each(rows, [&](size_t row) { round(row, rounding.grid); });
    return;
  }
  compute.for_each(rows, [&](size_t row) {
    const RowRange step =
        rounding.scheme->joins_rows() ? rounding.timeline->step_of(row) : RowRange{row, row + 1};
    if (row == std::max(step.begin, rows.begin))
      round_by_scheme({row, std::min(step.end, rows.end)});
  });
}

void RoundedRows::round_by_scheme(RowRange rows) {
  Matrix held(rows, order_.size());
  Matrix ties = held;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < held.cols; ++i) held[row][i] = values_.exact[row][order_[i]];
  }
  reference::round_by(*rounding_.scheme, rows, held, ties);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < held.cols; ++i) {
      values_.exact[row][order_[i]] = held[row][i];
      ties_[row][order_[i]] = ties[row][i];
    }
  }
}

void RoundedRows::age(const Timeline& timeline, int32_t step, Grid cold) {
  for (size_t row = values_.exact.rows.begin; row < is_cold_.size(); ++row) {
    if (is_cold_[row] || !timeline.is_cold(row, step)) continue;
    is_cold_[row] = true;
    round(row, cold);
  }
}

void RoundedRows::round(size_t row, Grid grid) {
  const auto own = values_.exact[row];
  const double scale = static_cast<float>(rounding_.scale);
  std::vector<double> held(own.size());
  std::vector<double> ties(rounding_.has_ties ? own.size() : 0);
  for (size_t i = 0; i < held.size(); ++i) held[i] = own[order_[i]];
  if (rounding_.rotation > 0) rotate(held, rounding_.rotation);
  double factor = scale;
  if (rounding_.rounds_factors) {
    round_to_grid(grid, held);
    round_to_grid(grid, {&factor, 1});
  }
  for (double& value : held) value *= factor;
  round_to_grid(grid, held, ties);
  if (rounding_.rotation > 0) {
    rotate(held, rounding_.rotation);
    spread(ties, rounding_.rotation);
  }
  for (size_t i = 0; i < held.size(); ++i) own[order_[i]] = held[i] / scale;
  for (size_t i = 0; i < ties.size(); ++i) ties_[row][order_[i]] = ties[i] / scale;
}

}  // namespace lockstep
