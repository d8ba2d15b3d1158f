#pragma once

#include <numbers>

#include "model/config.hpp"
#include "reference/ops/call.hpp"

namespace lockstep::reference {

// a + b
struct Add {
  static inline const Signature signature{"add", {{"a"}, {"b"}}};

  static Matrix formula(const Call& call) {
    return call.by_row(call.input(0).cols, [&](size_t row, std::span<double> y) {
      for (size_t i = 0; i < y.size(); ++i) y[i] = call.input(0)[row][i] + call.input(1)[row][i];
    });
  }

  static Operands operands() { return {}; }
};

inline double activate(Activation kind, double x) {
  using std::numbers::pi;
  switch (kind) {
    case Activation::Silu: return x / (1 + std::exp(-x));
    case Activation::Gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::GeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
  }
  return NAN;
}

// activation(gate) * up
struct GatedActivation {
  static inline const Signature signature{
      "gated_activation", {{"gate"}, {"up"}}, OpKind::Activation};

  Activation kind = Activation::Silu;

  Matrix formula(const Call& call) const {
    return call.by_row(call.input(0).cols, [&](size_t row, std::span<double> y) {
      for (size_t i = 0; i < y.size(); ++i)
        y[i] = activate(kind, call.input(0)[row][i]) * call.input(1)[row][i];
    });
  }

  Operands operands() const { return {{{"activation", name_of(kind)}}}; }
};

}  // namespace lockstep::reference
