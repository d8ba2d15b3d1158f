#include "harness/numerics/op_noise.hpp"

namespace lockstep::noise {

void predict(const reference::Convolution& op, const Subject& subject, Matrix& noise) {
  noise = op.sum_of(subject.call, square);
  const double relative = combined(subject.u, e * std::sqrt(op.taps.cols));
  for (size_t i = 0; i < noise.values.size(); ++i)
    noise.values[i] = relative * std::sqrt(noise.values[i] + square(subject.y.values[i]));
}

// Each value of the state carries a variance, which decays with it. The delta rule also shrinks an
// error along k, which is left out, and spreads it over the line, for which each gets the mean.
void predict(const reference::Recurrence& op, const Subject& subject, Matrix& noise) {
  using Step = reference::Recurrence::Step;
  noise = op.scan(subject.call, 2, [&](const Step& step, size_t column, std::span<double> both) {
    const size_t keys = step.k.size();
    const std::span line = both.first(keys);
    const std::span variances = both.last(keys);
    const double of_factors = subject.rounding.term_roundoff;
    const double summing = square(e) * static_cast<double>(keys) + square(of_factors);
    double of_change = square(combined(subject.u, 2 * of_factors) * step.v[column]);
    for (size_t i = 0; i < keys; ++i) {
      const double kept = line[i] * step.decay[i];
      // A decay that is the same from row to row errs the same way each time, for as many rows as
      // the state remembers.
      constexpr double longest_memory = 4096;
      const double memory = 1 / std::max(1 - step.decay[i], 1 / longest_memory);
      variances[i] = variances[i] * square(step.decay[i]) + (1 + memory) * square(subject.u * kept);
      if (op.is_delta_rule) of_change += summing * square(kept * step.k[i]);
    }
    const double y = op.advance(step, column, line);
    double variance = square(subject.u * y);
    double mean = 0;
    for (size_t i = 0; i < keys; ++i) {
      variances[i] += of_change * square(step.gain * step.k[i]) + square(subject.u * line[i]);
      mean += op.is_delta_rule ? variances[i] / static_cast<double>(keys) : 0;
    }
    for (size_t i = 0; i < keys; ++i)
      variance += (variances[i] + mean + summing * square(line[i])) * square(step.q[i]);
    return std::sqrt(variance);
  });
}

}  // namespace lockstep::noise
