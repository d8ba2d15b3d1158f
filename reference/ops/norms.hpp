#pragma once

#include "reference/ops/call.hpp"

namespace lockstep::reference {

// (gain + gain_offset) * x / sqrt(mean(x^2) + eps), over each stretch of gain.cols values
struct RmsNorm {
  static inline const Signature signature{"rms_norm", {{"x"}}};

  CodedWeight gain;
  double eps = 0;
  double gain_offset = 0;

  Matrix formula(const Call& call) const {
    const std::vector<double> g = gains();
    return call.by_row(call.input(0).cols, [&](size_t row, std::span<double> y) {
      for (size_t start = 0; start < y.size(); start += g.size()) {
        const auto x = call.input(0)[row].subspan(start, g.size());
        const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + eps);
        for (size_t i = 0; i < x.size(); ++i) y[start + i] = g[i] * x[i] / rms;
      }
    });
  }

  std::vector<double> gains() const {
    std::vector<double> values = gain.row(0);
    for (double& value : values) value += gain_offset;
    return values;
  }

  Operands operands() const { return {{{"eps", eps}}, {{"gain", gains()}}}; }
};

}  // namespace lockstep::reference
