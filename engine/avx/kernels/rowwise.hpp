#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/avx/kernels/vector_math.hpp"
#include "engine/ops.hpp"

// The kernels that work on one row at a time. `out` may be an input.
namespace lockstep::avx::LOCKSTEP_ISA {

LOCKSTEP_SIMD void rms_norm(const float* in, const float* gain, float eps, size_t size,
                            float* out) {
  // Summing in short runs keeps one huge channel from swamping the small ones after it.
  constexpr size_t run = 8 * lanes;
  double squares = 0;
  for (size_t i = 0; i < size; i += run) squares += dot(in + i, in + i, std::min(run, size - i));
  const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(size) + eps));
  for (size_t i = 0; i < size; i += lanes) {
    store(out + i, load(in + i, size - i) * scale * load(gain + i, size - i), size - i);
  }
}

LOCKSTEP_SIMD void rope(const engine::Rope& op, size_t row, float* scratch) {
  const size_t pairs = op.frequencies.size();
  float* cosines = scratch;
  float* sines = scratch + pairs;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double angle = op.positions[row] * op.frequencies[pair];
    cosines[pair] = static_cast<float>(op.magnitude * std::cos(angle));
    sines[pair] = static_cast<float>(op.magnitude * std::sin(angle));
  }
  const size_t spacing = op.pairing == QkOrder::Interleaved ? 2 : 1;
  const size_t partner = op.pairing == QkOrder::Interleaved ? 1 : pairs;
  std::memmove(op.out.row(row), op.in.row(row), op.in.width * sizeof(float));
  for (float* head = op.out.row(row); head < op.out.row(row + 1); head += op.head_dim) {
    for (size_t pair = 0; pair < pairs; ++pair) {
      const float a = head[pair * spacing];
      const float b = head[pair * spacing + partner];
      head[pair * spacing] = a * cosines[pair] - b * sines[pair];
      head[pair * spacing + partner] = a * sines[pair] + b * cosines[pair];
    }
  }
}

LOCKSTEP_SIMD void add(const engine::Add& op, size_t row) {
  for (size_t i = 0; i < op.out.width; i += lanes) {
    const size_t left = op.out.width - i;
    store(op.out.row(row) + i, load(op.a.row(row) + i, left) + load(op.b.row(row) + i, left), left);
  }
}

LOCKSTEP_SIMD Vec activate(Activation kind, Vec x) {
  if (kind == Activation::Silu) return x / (1 + exp(-x));
  if (kind == Activation::GeluTanh) {
    // (1 + tanh z) / 2 is the logistic function of 2z.
    constexpr float slope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    return x / (1 + exp(-slope * (x + 0.044715F * x * x * x)));
  }
  for (size_t i = 0; i < lanes; ++i) x[i] *= std::erfc(-x[i] / std::numbers::sqrt2_v<float>) / 2;
  return x;
}

LOCKSTEP_SIMD void gated_activation(const engine::GatedActivation& op, size_t row) {
  for (size_t i = 0; i < op.out.width; i += lanes) {
    const size_t left = op.out.width - i;
    const Vec gate = activate(op.kind, load(op.gate.row(row) + i, left));
    store(op.out.row(row) + i, gate * load(op.up.row(row) + i, left), left);
  }
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
