#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "engine/model/config.hpp"
#include "engine/model/weight.hpp"
#include "reference/matrix.hpp"
#include "reference/products.hpp"
#include "reference/timeline.hpp"

namespace lockstep::reference {

// The comment on each op gives its inputs and its formula.

// () -> scale * table[token]
struct Embed {
  Weight table;
  double scale = 1;
};

// (x) -> (gain + gain_offset) * x / sqrt(mean(x^2) + eps), over each stretch of gain.cols values
struct RmsNorm {
  Weight gain;
  double eps = 0;
  double gain_offset = 0;

  std::vector<double> gains() const;
};

// (x) -> soft_cap(weight x + bias)
struct Linear {
  Weight weight;
  Weight bias = {};
  double cap = 0;

  // Zeros if there is none.
  std::vector<double> biases() const;
};

// (x) -> each head's pairs, turned by position * frequency and multiplied by magnitude
struct Rope {
  std::vector<double> frequencies;
  size_t head_dim = 0;
  QkOrder pairing = QkOrder::Halves;
  double magnitude = 1;

  // The two columns of a head that make up a pair.
  std::pair<size_t, size_t> columns(size_t pair) const {
    if (pairing == QkOrder::Interleaved) return {2 * pair, 2 * pair + 1};
    return {pair, pair + frequencies.size()};
  }
};

struct AttentionShape {
  size_t heads = 0;
  size_t kv_heads = 0;
  size_t head_dim = 0;
  double scale = 1;
  double cap = 0;
  size_t window = 0;  // unless it is 0, a row sees only this many keys, up to its own
  // Only a supposed fault sets this: it changes the rows of the keys that a row sees.
  std::function<void(size_t row, std::vector<size_t>& keys)> remask = {};

  std::span<const double> head_of(std::span<const double> row, size_t head) const {
    return row.subspan(head * head_dim, head_dim);
  }
  std::span<const double> kv_head_of(std::span<const double> row, size_t head) const {
    return head_of(row, head / (heads / kv_heads));
  }
};

// (q, k) -> soft_cap(scale * q . k) for each visible key, and 0 for the rest
struct Scores {
  AttentionShape shape;
};

// (scores) -> exp(s) / sum(exp(s)) over the visible keys, and 0 for the rest
struct Softmax {
  AttentionShape shape;
};

// (q, k, v) -> sum over visible keys of softmax(scores) * v
struct Attention {
  AttentionShape shape;
};

// (a, b) -> a + b
struct Add {};

// (gate, up) -> activation(gate) * up
struct GatedActivation {
  Activation kind = Activation::Silu;
};

using Op =
    std::variant<Embed, RmsNorm, Linear, Rope, Scores, Softmax, Attention, Add, GatedActivation>;

// Keys and values are needed for all earlier rows; other inputs only for the rows being computed.
bool reads_history(const Op& op, size_t input);

// Null for an op that is no part of attention.
const AttentionShape* attention_shape(const Op& op);
AttentionShape* attention_shape(Op& op);

struct Call {
  const Timeline& timeline;
  RowRange rows;
  std::vector<const Matrix*> inputs;
  Compute compute = {};

  const Matrix& input(size_t index) const { return *inputs[index]; }
};

Matrix evaluate(const Op& op, const Call& call);

// The parts of attention, which the noise model needs too.

// The keys that a row attends to: their rows, and the first one's column among the scores.
struct VisibleKeys {
  std::vector<size_t> rows;
  size_t first_column = 0;
};
VisibleKeys visible_keys(const AttentionShape& shape, const Timeline& timeline, size_t row);
std::vector<double> head_scores(const AttentionShape& shape, std::span<const double> query_row,
                                const Matrix& keys, const VisibleKeys& visible, size_t head);
std::vector<double> softmax(std::span<const double> scores);

// cap * tanh(x / cap), or x if cap is 0.
double soft_cap(double x, double cap);
double activate(Activation kind, double x);

}  // namespace lockstep::reference
