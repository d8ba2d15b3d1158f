#pragma once

#include "harness/causes/test_rows.hpp"

namespace lockstep {

// The noise formulas were made for the model's own ops, and may fall short for a changed one.
inline constexpr double sharp_noise_limit = 2 * noise_limit;

// The least-squares fit of error = excess * signal, a value at a time. Sums of squares would not
// do: where the factor explains a large error, their difference is lost in rounding.
struct FactorFit {
  void add(double signal, double error);

  double excess = 0;
  double signal_squared = 0;
  double misfit = 0;  // the sum of the squares of what is left
};

// How recorded values bear on a hypothesis's prediction of them. The error is what the trace
// differs by from the model; the shift is what the fault says it should differ by.
struct Evidence {
  // Outside `cells`, the fault is taken to change nothing. Without the prediction's own noise,
  // everything is measured in common units.
  void add(const TestRows& tested, const Cells& cells, const Matrix& predicted,
           const Matrix* noise = nullptr);

  // Worth the cost of working out the noise under the fault.
  bool is_promising() const;
  bool leaves_noise() const;
  bool follows_a_plain_shift() const;
  // The shift stands out, the error follows it, and what remains is noise.
  bool proves(const Hypothesis& hypothesis) const;
  // Of values that were not used to choose: so well that none of `tried` hypotheses would by
  // chance.
  bool confirms(size_t tried) const;
  // The fault accounts for nearly all of a large error, which a mere likeness would not.
  bool is_sharp() const;
  // What a constant factor on the model's values would leave unexplained, in common units.
  double misfit_of_factor() const;

  // Sums over values, in units of the noise.
  double shift_squared = 0;
  double error_along_shift = 0;
  double remainder_squared = 0;
  // In common units, which rank one prediction against another.
  double misfit = 0;
  double misfit_elsewhere = 0;  // outside the cells
  double error_squared = 0;
  FactorFit factor;

  double worst_error = 0;  // in units of the model's noise
  double worst_remainder = 0;
  double largest_row_rms = 0;  // of the remainder
  size_t values = 0;
  size_t rows = 0;
  size_t foretold = 0;  // values that are not finite, as predicted
  bool contradicted = false;
};

// A value that is exact has a unit of 0.
inline double in_units(double gap, double unit) { return gap == 0 ? 0 : gap / unit; }

// Whether a misfit is too near the best one to be told from it. A misfit is a sum of squared
// noises, which scatters by some percent over many values and by some tens over few.
inline bool rivals(double misfit, double best) {
  constexpr double scatter_of_many = 1.05;
  constexpr double scatter_of_few = 50;
  return misfit < scatter_of_many * best + scatter_of_few;
}

}  // namespace lockstep
