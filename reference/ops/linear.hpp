#pragma once

#include "reference/ops/call.hpp"

namespace lockstep::reference {

// scale * table[token]. Its callers have checked the ids.
struct Embed {
  static inline const Signature signature{"embed", {}, OpKind::Table};

  CodedWeight table;
  double scale = 1;

  Matrix formula(const Call& call) const {
    return call.by_row(table.cols, [&](size_t row, std::span<double> y) {
      const auto entry = table.row(static_cast<size_t>(call.timeline[row].token));
      for (size_t i = 0; i < y.size(); ++i) y[i] = scale * entry[i];
    });
  }

  Operands operands() const { return {.settings = {{"scale", scale}}, .table = &table}; }
};

// soft_cap(scale * (weight x + bias))
struct Linear {
  static inline const Signature signature{"linear", {{"x"}}, OpKind::Product};

  CodedWeight weight;
  CodedWeight bias = {};
  double cap = 0;
  double scale = 1;
  size_t first_output = 0;  // if the weight has been cut to some of its rows

  Matrix formula(const Call& call) const {
    Matrix y(call.rows, weight.rows);
    call.compute.products->project(call.input(0), weight, call.compute.threads, y);
    if (bias.empty() && cap == 0 && scale == 1) return y;
    const std::vector<double> b = biases();
    call.compute.for_each(call.rows, [&](size_t row) {
      for (size_t i = 0; i < y.cols; ++i) y[row][i] = soft_cap(scale * (y[row][i] + b[i]), cap);
    });
    return y;
  }

  // Zeros if there is none.
  std::vector<double> biases() const {
    if (bias.empty()) return std::vector<double>(weight.rows);
    return bias.decode({0, 1}).columns({first_output, first_output + weight.rows}).values;
  }

  Operands operands() const {
    Operands all{{{"cap", cap}}, {{"bias", biases()}}};
    if (scale != 1) all.settings["scale"] = scale;
    return all;
  }
};

}  // namespace lockstep::reference
