#pragma once

#include "model/config.hpp"
#include "reference/ops/call.hpp"

namespace lockstep::reference {

// Each head's pairs, turned by position * frequency and multiplied by magnitude
struct Rope {
  static inline const Signature signature{"rope", {{"x"}}, OpKind::Rope};

  std::vector<double> frequencies;
  size_t head_dim = 0;
  QkOrder pairing = QkOrder::Halves;
  double magnitude = 1;
  size_t first_column = 0;                // of a head; those before it are not turned
  std::optional<RopeConfig> config = {};  // that the frequencies come from, if it is known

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
    if (pairing == QkOrder::Interleaved)
      return {first_column + 2 * pair, first_column + 2 * pair + 1};
    return {first_column + pair, first_column + pair + frequencies.size()};
  }

  Operands operands() const {
    Operands all{.settings = {{"pairing", name_of(pairing)}, {"magnitude", magnitude}},
                 .constants = {{"frequencies", frequencies}}};
    if (first_column > 0) all.settings["first_column"] = first_column;
    return all;
  }
};

}  // namespace lockstep::reference
