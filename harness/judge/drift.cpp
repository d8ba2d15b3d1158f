#include "harness/judge/drift.hpp"

#include <cmath>

namespace lockstep {
namespace {

using Values = std::span<const double>;

// Unlike std::max, this keeps a NaN.
void raise_to(double& largest, double value) {
  if (value > largest || std::isnan(value)) largest = value;
}

double relative_error(Values expected, Values actual) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

double kl_divergence(Values expected, Values actual) {
  const double expected_total = log_sum_exp(expected);
  const double actual_total = log_sum_exp(actual);
  double divergence = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double log_p = expected[i] - expected_total;
    divergence += std::exp(log_p) * (log_p - (actual[i] - actual_total));
  }
  return divergence < 0 ? 0 : divergence;
}

void add_logits(reports::LogitDrift& drift, Values expected, Values actual) {
  const auto top = [](Values logits) { return std::ranges::max_element(logits) - logits.begin(); };
  const double kl = kl_divergence(expected, actual);
  ++drift.rows;
  drift.same_top += top(expected) == top(actual) && !std::isnan(kl) ? 1 : 0;
  drift.mean_kl += (kl - drift.mean_kl) / static_cast<double>(drift.rows);
  raise_to(drift.largest_kl, kl);
  raise_to(drift.relative, relative_error(expected, actual));
  for (size_t i = 0; i < expected.size(); ++i)
    raise_to(drift.largest_difference, std::abs(actual[i] - expected[i]));
}

template <typename Visit>
bool for_each_row(const TracePair& traces, Site site, const Visit& visit) {
  const std::vector<PairedRows> parts = traces.parts(site);
  for (const PairedRows& part : parts) {
    const auto [expected, actual] = traces.read(site, part);
    for (size_t row = part.actual.begin; row < part.actual.end; ++row)
      visit(expected[row], actual[row]);
  }
  return !parts.empty();
}

}  // namespace

double log_sum_exp(Values logits) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - highest);
  return highest + std::log(total);
}

void measure_drift(const TracePair& traces, reports::Verdict& verdict) {
  for (const auto& [site, stored] : traces.expected->sites) {
    if (site.kind != SiteKind::LayerOut) continue;
    reports::LayerDrift drift{site.layer};
    const auto add = [&](Values expected, Values actual) {
      raise_to(drift.relative, relative_error(expected, actual));
    };
    if (for_each_row(traces, site, add)) verdict.layer_drift.push_back(drift);
  }
  reports::LogitDrift drift;
  const auto add = [&](Values expected, Values actual) { add_logits(drift, expected, actual); };
  if (for_each_row(traces, {SiteKind::Logits}, add)) verdict.logit_drift = drift;
}

}  // namespace lockstep
