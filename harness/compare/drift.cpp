#include "harness/compare/drift.hpp"

#include <cmath>

#include "base/dense_math.hpp"

namespace lockstep {
namespace {

using Values = std::span<const double>;

// Unlike std::max, this keeps a NaN.
void raise_to(double& largest, double value) {
  if (value > largest || std::isnan(value)) largest = value;
}

struct RowDrift {
  double relative = 0;
  double largest_difference = 0;
  double kl = 0;
  bool has_same_top = false;
};

LOCKSTEP_FOR_EACH_CPU RowDrift drift_of_values(Values expected, Values actual) {
  double error = 0;
  double size = 0;
  double largest = 0;
#pragma omp simd reduction(+ : error, size) reduction(max : largest)
  for (size_t i = 0; i < expected.size(); ++i) {
    const double difference = std::abs(actual[i] - expected[i]);
    error += difference * difference;
    size += expected[i] * expected[i];
    largest = difference > largest ? difference : largest;
  }
  return {error == 0 ? 0 : std::sqrt(error / size), std::isnan(error) ? error : largest};
}

struct SoftmaxSums {
  double highest;
  double log_total;
  double mean_excess;  // of the logits over others, weighted by their probabilities
};

LOCKSTEP_FOR_EACH_CPU SoftmaxSums softmax_of(Values logits, Values others) {
  const size_t count = logits.size();
  const double highest = highest_of(logits.data(), count);
  double total = 0;
  double excess = 0;
#pragma omp simd reduction(+ : total, excess)
  for (size_t i = 0; i < count; ++i) {
    const double weight = dense_exp(logits[i] - highest);
    total += weight;
    excess += weight * (logits[i] - others[i]);
  }
  return {highest, highest + std::log(total), excess / total};
}

RowDrift drift_of_logits(Values expected, Values actual) {
  RowDrift drift = drift_of_values(expected, actual);
  const SoftmaxSums p = softmax_of(expected, actual);
  const SoftmaxSums q = softmax_of(actual, expected);
  const double kl = p.mean_excess - (p.log_total - q.log_total);
  drift.kl = kl < 0 ? 0 : kl;
  drift.has_same_top =
      !std::isnan(kl) && std::ranges::find(expected, p.highest) - expected.begin() ==
                             std::ranges::find(actual, q.highest) - actual.begin();
  return drift;
}

std::vector<RowDrift> by_row(const TracePair& traces, Site site,
                             RowDrift (*measure)(Values, Values)) {
  const std::vector<PairedRows> parts = traces.parts(site);
  if (parts.empty()) return {};
  const RowShape shape = traces.common_shape(site);
  std::vector<size_t> firsts = {0};
  for (const PairedRows& part : parts) firsts.push_back(firsts.back() + part.actual.size());
  std::vector<RowDrift> rows(firsts.back());
  traces.compute.for_each({0, parts.size()}, [&](size_t index) {
    const auto [expected, actual] = traces.read(site, shape, parts[index]);
    for (size_t row = actual.rows.begin, next = firsts[index]; row < actual.rows.end; ++row)
      rows[next++] = measure(expected[row], actual[row]);
  });
  return rows;
}

void add_row(const RowDrift& row, reports::LogitDrift& drift) {
  ++drift.rows;
  drift.same_top += row.has_same_top ? 1 : 0;
  drift.mean_kl += (row.kl - drift.mean_kl) / static_cast<double>(drift.rows);
  raise_to(drift.largest_kl, row.kl);
  raise_to(drift.relative, row.relative);
  raise_to(drift.largest_difference, row.largest_difference);
}

}  // namespace

void add_logits(const Matrix& expected, const Matrix& actual, reports::LogitDrift& drift) {
  for (size_t row = actual.rows.begin; row < actual.rows.end; ++row)
    add_row(drift_of_logits(expected[row], actual[row]), drift);
}

void measure_drift(const TracePair& traces, reports::Verdict& verdict) {
  for (const auto& [site, stored] : traces.expected->sites) {
    if (site.name != sites::layer_out) continue;
    const std::vector<RowDrift> rows = by_row(traces, site, drift_of_values);
    reports::LayerDrift drift{site.layer};
    for (const RowDrift& row : rows) raise_to(drift.relative, row.relative);
    if (!rows.empty()) verdict.layer_drift.push_back(drift);
  }
  reports::LogitDrift drift;
  for (const RowDrift& row : by_row(traces, {sites::logits}, drift_of_logits)) add_row(row, drift);
  if (drift.rows > 0) verdict.logit_drift = drift;
}

}  // namespace lockstep
