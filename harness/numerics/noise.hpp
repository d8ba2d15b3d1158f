#pragma once

#include "harness/numerics/rounding.hpp"

namespace lockstep {

// An error of more than this many times the noise is a divergence.
inline constexpr double noise_limit = 6;

// The most that the RMS of a row's errors comes to in a correct engine, in units of the noise.
inline constexpr double row_rms_limit = 1.5;

// In place of a noise or a limit: the value means nothing, like a masked score.
inline constexpr double not_judged = -1;

// The relative error of a value that has been stored once.
double storage_roundoff(const Numerics& numerics);

// The same for a node, which the model may keep in f32.
double storage_roundoff(const reference::Node& node, const Numerics& numerics);

// By input, or null: how far each value may be from the engine's, which rounded a tie the other
// way.
using Ties = std::vector<const Matrix*>;

// For each element of `exact`, the size of error that rounding gives in a correct engine.
// docs/method.md lists the formulas.
Matrix predict_noise(const reference::Op& op, const reference::Call& call, const Matrix& exact,
                     const Numerics& numerics, const Rounding& rounding = {},
                     const Ties& ties = {});

// The op's values and their noise, nearly, if there is a quick way to be sure that `actual` passes.
std::optional<std::pair<Matrix, Matrix>> predict_if_right(
    const reference::Op& op, const reference::Call& call, const Matrix& actual,
    const Numerics& numerics, const Rounding& rounding, const Ties& ties);

}  // namespace lockstep
