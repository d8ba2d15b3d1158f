#pragma once

#include <algorithm>
#include <cmath>

#include "harness/judge/noise.hpp"

// What the noise formulas of all ops share.
namespace lockstep::noise {

inline constexpr double e = 0x1p-24;  // the roundoff of f32, in which every engine accumulates
inline constexpr double f16_roundoff = 0x1p-11;
inline constexpr double smallest_normal_f16 = 0x1p-14;
inline constexpr double f16_underflow = 0x1p-25;  // the most that rounding moves a smaller value

inline double square(double x) { return x * x; }

// Independent errors add in quadrature. Squares of f32 values cannot overflow an f64.
template <typename... Terms>
double combined(Terms... terms) {
  return std::sqrt((square(terms) + ...));
}

// Of the inputs and results of matrix products.
inline double product_roundoff(const Numerics& numerics) {
  return std::max(e, info(numerics.precision).roundoff);
}

// For a sum whose terms have squares that add up to `terms`, and that gives `y` after any soft cap.
// A cap flattens the sum's error, and rounds three times itself; its tanh may cancel near 0.
inline double product_variance(double terms, double y, double relative, double cap, double u) {
  if (cap == 0) return square(relative) * (terms + square(y));
  const double slope = 1 - square(y / cap);
  return square(relative) * (square(slope) * terms + square(y)) + square(u * y) + square(e * cap);
}

// An op, its exact result, and how an engine rounds it.
struct Subject {
  const reference::Call& call;
  const Matrix& y;
  const Numerics& numerics;
  const Leeway& leeway;
};

// Each fills `noise`, which starts as zeros.
void predict_for(const reference::Scores& op, const Subject& subject, Matrix& noise);
void predict_for(const reference::Softmax& op, const Subject& subject, Matrix& noise);
void predict_for(const reference::Attention& op, const Subject& subject, Matrix& noise);

}  // namespace lockstep::noise
