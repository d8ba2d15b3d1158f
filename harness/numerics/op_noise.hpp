#pragma once

#include <algorithm>
#include <cmath>

#include "harness/numerics/noise.hpp"

// The noise of each op, and what those formulas share. docs/method.md lists them, and these are the
// reasons for their terms:
// - Embedding and residual. Each value is rounded once. A sum may cancel, so its noise follows the
//   addends and not the result.
// - Norm. The square root and the division round twice, a running sum of K squares errs in
//   proportion to √K, and beside a huge channel small squares vanish from the sum.
// - Product and score. Each term is rounded on its own, so the error follows the root of the
//   squared terms even where the sum cancels, and it grows with √K as the running sum is rounded.
// - Soft cap. Where tanh is flat it hides the sum's error, but it rounds its own argument and
//   result.
// - RoPE. A rotation mixes a pair, so both values get the noise of its length. An f32 angle errs in
//   proportion to its size, and a frequency that comes from a recurrence is rounded once for each
//   pair before it.
// - Probability. A score that is off by δ moves it by the factor exp(δ), and moves the total too.
//   The total is a sum of n positive terms, whose errors may all point one way.
// - Attention. It is a product of the probabilities and V. The noise of a score moves its
//   probability, which pulls y towards or away from that key's value. Equal keys, which repeated
//   text gives without RoPE, round alike, so each of m equal keys counts m times in the sums over
//   keys. Beside an attention sink, thousands of f16 probabilities underflow in the same direction.
// - Gated activation. exp() magnifies its argument's rounding by |gate|, and an activation that
//   underflows loses up to t before up multiplies it.
//
// In f16, a weight, gain or input below 2⁻¹⁴ loses bits when the engine casts it. That loss, times
// the other factor, is added to the noise. Each weight of a product is taken to lose 2⁻²⁵, unless
// the file is in f16.
//
// If quantised weights have an offset, as in MLX, it counts as one more term, since scale × level
// is rounded before the offset cancels it. The terms and results of a LoRA adapter's two products
// count too.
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

// The least noise of any value: what underflow may lose.
inline double floor_of(const Numerics& numerics) {
  if (numerics.precision != Precision::F16) return 1e-37;
  return numerics.flush_to_zero ? smallest_normal_f16 : 0x1p-24;
}

// One call of an op, its exact result, and how an engine rounds it.
struct Subject {
  const reference::Call& call;
  const Matrix& y;
  const Numerics& numerics;
  const Rounding& rounding;
  const Ties& ties;
  double u = storage_roundoff(numerics);
  double t = floor_of(numerics);

  const Matrix* ties_of(size_t input) const { return input < ties.size() ? ties[input] : nullptr; }

  // How far a value moves that is too small for f16's full precision, if the engine casts it.
  double underflow_of(double value) const {
    if (numerics.precision != Precision::F16 || !(std::abs(value) < smallest_normal_f16)) return 0;
    if (numerics.flush_to_zero) return std::abs(value);
    return std::abs(round_to(Precision::F16, static_cast<float>(value)) - value);
  }
};

// Each fills `noise`, which starts as zeros.
void predict(const reference::InputTensor& op, const Subject& subject, Matrix& noise);
void predict(const reference::Embed& op, const Subject& subject, Matrix& noise);
void predict(const reference::RmsNorm& op, const Subject& subject, Matrix& noise);
void predict(const reference::Linear& op, const Subject& subject, Matrix& noise);
void predict(const reference::Rope& op, const Subject& subject, Matrix& noise);
void predict(const reference::Scores& op, const Subject& subject, Matrix& noise);
void predict(const reference::Softmax& op, const Subject& subject, Matrix& noise);
void predict(const reference::Attention& op, const Subject& subject, Matrix& noise);
void predict(const reference::Add& op, const Subject& subject, Matrix& noise);
void predict(const reference::GatedActivation& op, const Subject& subject, Matrix& noise);
void predict(const reference::Given& op, const Subject& subject, Matrix& noise);
void predict(const reference::Lookup& op, const Subject& subject, Matrix& noise);
void predict(const reference::Choose& op, const Subject& subject, Matrix& noise);
void predict(const reference::IndexedLinear& op, const Subject& subject, Matrix& noise);
void predict(const reference::RowProgram& op, const Subject& subject, Matrix& noise);
void predict(const reference::SequenceProgram& op, const Subject& subject, Matrix& noise);
void predict(const reference::Formula& op, const Subject& subject, Matrix& noise);
void predict(const reference::Convolution& op, const Subject& subject, Matrix& noise);
void predict(const reference::Recurrence& op, const Subject& subject, Matrix& noise);
void predict(const reference::Unknown& op, const Subject& subject, Matrix& noise);

// Also fills `y`, which is the subject's.
bool predict_if_right(const reference::Linear& op, const Subject& subject, const Matrix& actual,
                      Matrix& y, Matrix& noise);
// It never gives up. Where `actual` seems wrong, it looks more closely at the noise.
bool predict_if_right(const reference::Formula& op, const Subject& subject, const Matrix& actual,
                      Matrix& y, Matrix& noise);

}  // namespace lockstep::noise
