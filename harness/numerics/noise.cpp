#include "harness/numerics/noise.hpp"

#include "base/dense_math.hpp"
#include "harness/numerics/op_noise.hpp"

namespace lockstep {
namespace {

LOCKSTEP_FOR_EACH_CPU void add_floor(std::span<double> noise, double floor) {
  // Far above the floor, the root would give the noise back unchanged.
  const double unaffected = floor * 0x1p28;
  const size_t count = noise.size();
  double least = HUGE_VAL;
#pragma omp simd reduction(min : least)
  for (size_t i = 0; i < count; ++i) {
    const double value = noise[i];
    least = value < least ? value : least;
  }
  for (size_t i = 0; least < unaffected && i < count; ++i)
    noise[i] = noise[i] == not_judged ? not_judged : noise::combined(noise[i], floor);
}

}  // namespace

double storage_roundoff(const Numerics& numerics) {
  // tf32 touches only products, and an f64 run is held to f32, in which traces are stored.
  return numerics.precision == Precision::Tf32 ? noise::e : noise::product_roundoff(numerics);
}

double storage_roundoff(const reference::Node& node, const Numerics& numerics) {
  return node.type.dtype == reference::Dtype::F32 ? noise::e
                                                  : storage_roundoff(numerics_at(node, numerics));
}

Matrix predict_noise(const reference::Op& op, const reference::Call& call, const Matrix& exact,
                     const Numerics& numerics, const Rounding& rounding, const Ties& ties) {
  const noise::Subject subject{call, exact, numerics, rounding, ties};
  Matrix result(exact.rows, exact.cols);
  std::visit([&](const auto& one) { noise::predict(one, subject, result); }, op);
  call.compute.for_each(exact.rows, [&](size_t row) { add_floor(result[row], subject.t); });
  return result;
}

std::optional<std::pair<Matrix, Matrix>> predict_if_right(
    const reference::Op& op, const reference::Call& call, const Matrix& actual,
    const Numerics& numerics, const Rounding& rounding, const Ties& ties) {
  Matrix y;
  Matrix result;
  const noise::Subject subject{call, y, numerics, rounding, ties};
  const auto passes = [&](const auto& one) {
    if constexpr (requires { noise::predict_if_right(one, subject, actual, y, result); })
      return noise::predict_if_right(one, subject, actual, y, result);
    return false;
  };
  if (!std::visit(passes, op)) return std::nullopt;
  call.compute.for_each(y.rows, [&](size_t row) { add_floor(result[row], subject.t); });
  return std::pair(std::move(y), std::move(result));
}

}  // namespace lockstep
