#pragma once

#include <cmath>
#include <span>

#include "harness/findings/gain.hpp"

namespace lockstep {

// Error over limit. A value that is not finite, on either side, never agrees.
double error_ratio(double expected, double actual, double limit);

// One head of one row (or the whole row, without heads), by its worst value.
struct Cell {
  double ratio = 0;
  size_t column = 0;
  double expected = 0;
  double actual = 0;
  double limit = 0;
  bool blind = false;             // zeros would have passed too
  double sensitivity = INFINITY;  // the smallest error in a factor that would have failed
  double squares = 0;             // of the ratios of all its values
  size_t values = 0;
  GainFit gain = {};
};

// Each value may be off by `factor` times its limit.
Cell compare_elements(std::span<const double> expected, std::span<const double> actual,
                      std::span<const double> limits, double factor = 1);

}  // namespace lockstep
