#pragma once

#include "harness/trace/numerics.hpp"
#include "reference/ops.hpp"

namespace lockstep {

// An error of more than this many times the noise is a divergence.
inline constexpr double noise_limit = 6;

// In place of a noise or a limit: the value means nothing, like a masked score.
inline constexpr double not_judged = -1;

// The relative error of a value that has been stored once.
double storage_roundoff(const Numerics& numerics);

// For each element of `exact`, the size of error that rounding gives in a correct engine.
// docs/method.md derives the formulas.
Matrix predict_noise(const reference::Op& op, const reference::Call& call, const Matrix& exact,
                     const Numerics& numerics);

}  // namespace lockstep
