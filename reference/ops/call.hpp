#pragma once

#include <cmath>
#include <map>
#include <variant>

#include "reference/ops/products.hpp"
#include "reference/tensor/timeline.hpp"

// What every op is written in terms of.
namespace lockstep::reference {

// The kinds of kernel around which engines round in ways of their own.
enum class OpKind {
  Other,
  Product,
  Attention,
  Activation,
  Experts,
  Choice,
  Sequence,
  Table,
  Rope,
  Formula
};

// Which rows of an input one row of the result needs. Only the last may be of another stream: it is
// all the rows there that have the same sequence number.
enum class Reads { OwnRow, EarlierRowsToo, WholeSequence };

struct Input {
  std::string_view name;
  Reads reads = Reads::OwnRow;
};

struct Signature {
  std::string_view name;
  std::vector<Input> inputs;
  OpKind kind = OpKind::Other;
  bool repeats = false;  // it takes any number of its one input
};

// All that an op takes beside other nodes' values, by name.
struct Operands {
  std::map<std::string_view, std::variant<double, size_t, std::string_view>> settings = {};
  std::map<std::string, std::vector<double>> vectors = {};         // small weights, decoded
  std::map<std::string_view, std::vector<double>> constants = {};  // that follow from settings
  const CodedWeight* table = nullptr;                              // with a row for each token id
};

// By row, the rows of the keys that it attends to.
using KeyMask = std::map<size_t, std::vector<size_t>>;

// A request for some rows of an op's result.
struct Call {
  const Timeline& timeline;
  RowRange rows;
  std::vector<const Matrix*> inputs;
  Compute compute = {};
  const KeyMask* mask = nullptr;           // in place of attention's own rule
  const Timeline* other_stream = nullptr;  // of the keys, if they are not of the result's stream

  const Matrix& input(size_t index) const { return *inputs[index]; }

  // Calls fill(row, y) for each row of a new matrix of zeros.
  template <typename Fill>
  Matrix by_row(size_t cols, const Fill& fill) const {
    Matrix out(rows, cols);
    compute.for_each(rows, [&](size_t row) { fill(row, out[row]); });
    return out;
  }

  // Calls use(history) for sequences of rows that between them hold all the wanted ones.
  template <typename Use>
  void for_each_history(const Use& use) const {
    std::vector<bool> is_done(rows.end);
    for (size_t last = rows.end; last-- > rows.begin;) {
      if (is_done[last]) continue;
      const std::vector<size_t> history = timeline.history(last);
      use(history);
      for (const size_t row : history) is_done[row] = true;
    }
  }
};

inline double dot(std::span<const double> a, std::span<const double> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// A cap of 0 is none.
inline double soft_cap(double x, double cap) { return cap == 0 ? x : cap * std::tanh(x / cap); }

}  // namespace lockstep::reference
