#pragma once

#include <cmath>
#include <span>

namespace lockstep {

// Fits a constant factor between expected and actual values. Pooled over many values, it shows a
// factor that is too near 1 for any single value to fail.
class GainFit {
 public:
  void add(std::span<const double> expected, std::span<const double> actual,
           std::span<const double> noise) {
    for (size_t i = 0; i < expected.size(); ++i) {
      const double signal = expected[i] / noise[i];
      error_along_signal_ += signal * (actual[i] - expected[i]) / noise[i];
      signal_power_ += signal * signal;
    }
  }

  double excess() const { return signal_power_ > 0 ? error_along_signal_ / signal_power_ : 0; }

  // `correlated` is how many values share one rounding error.
  bool is_significant(double roundoff, double correlated) const {
    return std::abs(excess()) > roundoff + 6 * std::sqrt(correlated / signal_power_);
  }

 private:
  double error_along_signal_ = 0;
  double signal_power_ = 0;
};

}  // namespace lockstep
