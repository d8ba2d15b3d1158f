#pragma once

#include <cmath>

namespace lockstep {

// Fits a constant factor between expected and actual values. Pooled over many values, it shows a
// factor that is too near 1 for any single value to fail.
struct GainFit {
  // Sums, with errors and values in units of their noise.
  double error_along_signal = 0;
  double signal_power = 0;
  double signal_size = 0;

  void add(const GainFit& other) {
    error_along_signal += other.error_along_signal;
    signal_power += other.signal_power;
    signal_size += other.signal_size;
  }

  double excess() const { return signal_power > 0 ? error_along_signal / signal_power : 0; }

  // The excess if every value were too large by its whole noise.
  double excess_of_noise() const { return signal_power > 0 ? signal_size / signal_power : 0; }

  // The most that chance adds to it. `correlated` is how many values share one rounding error.
  double by_chance(double correlated) const { return 6 * std::sqrt(correlated / signal_power); }
};

}  // namespace lockstep
