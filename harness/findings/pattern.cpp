#include "harness/findings/pattern.hpp"

#include "harness/findings/tally.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep {
namespace {

void extend(std::vector<reports::Stretch>& stretches, size_t next) {
  if (stretches.empty() || stretches.back().last + 1 != next) stretches.push_back({next, next});
  stretches.back().last = next;
}

}  // namespace

void PatternFinder::add_row(size_t row, bool is_wrong) {
  const RowRange step = timeline_.step_of(row);
  Count& count = steps_[timeline_.depth(step.begin) == 0 ? 0 : step.size() > 1 ? 1 : 2];
  ++count.rows;
  is_wrong_by_sequence_[timeline_[row].sequence] |= is_wrong;
  if (!is_wrong) return;
  ++count.wrong;
  positions_.insert(timeline_.depth(row));
}

void PatternFinder::add_values(std::span<const double> expected, std::span<const double> actual,
                               std::span<const double> limits, double limit_factor) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (limits[i] == not_judged) continue;
    const double limit = limit_factor * limits[i];
    if (expected[i] != 0 && lowest_factor_ <= highest_factor_) {
      // Rounding scales with the values.
      const double factor = actual[i] / expected[i];
      const double margin = limit / std::abs(expected[i]) * std::max(1.0, std::abs(factor));
      lowest_factor_ = std::max(lowest_factor_, factor - margin);
      highest_factor_ = std::min(highest_factor_, factor + margin);
    }
    if (error_ratio(expected[i], actual[i], limit) <= 1) continue;
    if (expected[i] == 0 || !std::isfinite(actual[i] - expected[i])) lowest_factor_ = INFINITY;
    columns_[i] = true;
    ++wrong_values_;
    zeros_ += actual[i] == 0 ? 1 : 0;
    nans_ += std::isnan(actual[i]) ? 1 : 0;
    infinities_ += std::isinf(actual[i]) ? 1 : 0;
  }
}

std::string PatternFinder::phase() const {
  const auto& [first, chunk, single] = steps_;
  if (single.rows > 0 && single.wrong == 0) return "prefill";
  // One wrong row says nothing about its kind of step.
  if (first.rows < 2 || first.wrong > 0 || chunk.wrong + single.wrong < 2) return "";
  return chunk.wrong == 0 ? "decode" : "cached";
}

reports::Pattern PatternFinder::finish() const {
  reports::Pattern pattern;
  for (const size_t position : positions_) extend(pattern.positions, position);
  for (size_t i = 0; i < columns_.size(); ++i) {
    if (columns_[i]) extend(pattern.columns, i);
  }
  pattern.width = columns_.size();
  pattern.phase = phase();
  for (const auto& [sequence, is_wrong] : is_wrong_by_sequence_) {
    if (is_wrong) pattern.sequences.push_back(sequence);
  }
  if (pattern.sequences.size() == is_wrong_by_sequence_.size()) pattern.sequences.clear();
  if (wrong_values_ == 0) return pattern;
  if (zeros_ == wrong_values_) pattern.values = "zero";
  if (nans_ == wrong_values_) pattern.values = "nan";
  if (infinities_ == wrong_values_) pattern.values = "inf";
  if (wrong_values_ > 2 && pattern.values.empty() && lowest_factor_ <= highest_factor_ &&
      (lowest_factor_ > 1 || highest_factor_ < 1)) {
    pattern.factor = (lowest_factor_ + highest_factor_) / 2;
  }
  return pattern;
}

}  // namespace lockstep
