#pragma once

#include "reference/ops/call.hpp"

// Ops that carry something along a sequence, as in state-space layers and linear attention.
namespace lockstep::reference {

// For each channel, the sum over the latest rows of a tap times the value
struct Convolution {
  static inline const Signature signature{
      "convolution", {{"x", Reads::EarlierRowsToo}}, OpKind::Sequence};

  CodedWeight taps;  // by channel, the oldest first

  // Adds up term(tap times value).
  template <typename Term>
  Matrix sum_of(const Call& call, const Term& term) const {
    const Matrix filters = taps.decode({0, taps.rows});
    return call.by_row(taps.rows, [&](size_t row, std::span<double> y) {
      std::optional<size_t> source = row;
      for (size_t tap = taps.cols; tap-- > 0 && source; source = call.timeline.previous(*source)) {
        for (size_t i = 0; i < y.size(); ++i)
          y[i] += term(filters[i][tap] * call.input(0)[*source][i]);
      }
    });
  }

  Matrix formula(const Call& call) const { return sum_of(call, std::identity()); }
  Operands operands() const { return {.vectors = {{"taps", taps.decode({0, taps.rows}).values}}}; }
};

// Each head has a matrix S, with a line for each column of v, that starts as zeros. Each row does
//   S *= exp(log_decay);  S += gain * (v - S k) k';  y = S q
// where S k is left out unless it is the delta rule. A decay is for a head, or for a column of k.
struct Recurrence {
  static inline const Signature signature{"recurrence",
                                          {{"q", Reads::EarlierRowsToo},
                                           {"k", Reads::EarlierRowsToo},
                                           {"v", Reads::EarlierRowsToo},
                                           {"log_decay", Reads::EarlierRowsToo},
                                           {"gain", Reads::EarlierRowsToo}},
                                          OpKind::Sequence};

  size_t heads = 1;
  bool is_delta_rule = false;

  // One row of one head.
  struct Step {
    std::span<const double> q, k, v;
    std::vector<double> decay;
    double gain;
  };

  // Calls advance(step, column of v, line) along each sequence, which gives the result's value. A
  // line has `planes` numbers for each column of k.
  template <typename Advance>
  Matrix scan(const Call& call, size_t planes, const Advance& advance) const {
    const size_t keys = call.input(1).cols / heads;
    const size_t values = call.input(2).cols / heads;
    Matrix y(call.rows, heads * values);
    call.for_each_history([&](std::span<const size_t> history) {
      call.compute.for_each({0, heads}, [&](size_t head) {
        Matrix state({0, values}, planes * keys);
        for (const size_t row : history) {
          const Step step = step_of(call, row, head);
          for (size_t j = 0; j < values; ++j) {
            const double value = advance(step, j, state[j]);
            if (row >= call.rows.begin) y[row][head * values + j] = value;
          }
        }
      });
    });
    return y;
  }

  double advance(const Step& step, size_t column, std::span<double> line) const {
    for (size_t i = 0; i < line.size(); ++i) line[i] *= step.decay[i];
    const double change = step.gain * (step.v[column] - (is_delta_rule ? dot(line, step.k) : 0));
    for (size_t i = 0; i < line.size(); ++i) line[i] += change * step.k[i];
    return dot(line, step.q);
  }

  Matrix formula(const Call& call) const {
    return scan(call, 1, [this](const Step& step, size_t column, std::span<double> line) {
      return advance(step, column, line);
    });
  }

  Operands operands() const {
    return {{{"heads", heads}, {"rule", is_delta_rule ? "delta" : "plain"}}};
  }

 private:
  Step step_of(const Call& call, size_t row, size_t head) const {
    const auto part = [&](size_t input) {
      const size_t width = call.input(input).cols / heads;
      return call.input(input)[row].subspan(head * width, width);
    };
    Step step{part(0), part(1), part(2), std::vector<double>(part(1).size()), part(4)[0]};
    for (size_t i = 0; i < step.decay.size(); ++i)
      step.decay[i] = std::exp(part(3)[i % part(3).size()]);
    return step;
  }
};

}  // namespace lockstep::reference
