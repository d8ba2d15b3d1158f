#pragma once

#include "harness/trace/numerics.hpp"
#include "reference/ops.hpp"

namespace lockstep {

// An error of more than this many times the noise is a divergence.
inline constexpr double noise_limit = 6;

// The most that the RMS of a row's errors comes to in a correct engine, in units of the noise.
inline constexpr double loud_row = 1.5;

// In place of a noise or a limit: the value means nothing, like a masked score.
inline constexpr double not_judged = -1;

// The relative error of a value that has been stored once.
double storage_roundoff(const Numerics& numerics);

// What replay cannot reproduce of an op's rounding steps.
struct Leeway {
  std::vector<const Matrix*> ties = {};  // by input: how far a value may be from the engine's
  Precision probabilities = Precision::F32;
  bool f16_value_sum = false;
  bool rotated_values = false;

  const Matrix* ties_of(size_t input) const { return input < ties.size() ? ties[input] : nullptr; }
};

// For each element of `exact`, the size of error that rounding gives in a correct engine.
// docs/method.md derives the formulas.
Matrix predict_noise(const reference::Op& op, const reference::Call& call, const Matrix& exact,
                     const Numerics& numerics, const Leeway& leeway = {});

}  // namespace lockstep
