#pragma once

#include "engine/model/config.hpp"
#include "reference/ops/call.hpp"

namespace lockstep::reference {

// Each head's pairs, turned by position * frequency and multiplied by magnitude
struct Rope {
  static inline const Signature signature{"rope", {{"x"}}};

  std::vector<double> frequencies;
  size_t head_dim = 0;
  QkOrder pairing = QkOrder::Halves;
  double magnitude = 1;

  Matrix formula(const Call& call) const {
    return call.by_row(call.input(0).cols, [&](size_t row, std::span<double> y) {
      const auto x = call.input(0)[row];
      std::ranges::copy(x, y.begin());
      for (size_t pair = 0; pair < frequencies.size(); ++pair) {
        const double angle = call.timeline[row].position * frequencies[pair];
        const double cos = magnitude * std::cos(angle);
        const double sin = magnitude * std::sin(angle);
        const auto [a, b] = columns(pair);
        for (size_t head = 0; head < y.size(); head += head_dim) {
          y[head + a] = x[head + a] * cos - x[head + b] * sin;
          y[head + b] = x[head + a] * sin + x[head + b] * cos;
        }
      }
    });
  }

  // The two columns of a head that make up a pair.
  std::pair<size_t, size_t> columns(size_t pair) const {
    if (pairing == QkOrder::Interleaved) return {2 * pair, 2 * pair + 1};
    return {pair, pair + frequencies.size()};
  }

  Operands operands() const {
    return {.settings = {{"pairing", name_of(pairing)}, {"magnitude", magnitude}},
            .constants = {{"frequencies", frequencies}}};
  }
};

}  // namespace lockstep::reference
