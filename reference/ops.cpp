#include "reference/ops.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "reference/attention_blocks.hpp"
#include "reference/dequantize.hpp"

namespace lockstep::reference {
namespace {

double dot(std::span<const double> a, std::span<const double> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// Calls fill(row, y) for each row of a new matrix of zeros.
template <typename Fill>
Matrix by_row(const Call& call, size_t cols, const Fill& fill) {
  Matrix out(call.rows, cols);
  call.compute.for_each(call.rows, [&](size_t row) { fill(row, out[row]); });
  return out;
}

// Calls fill(row, head, visible keys, y) for each head, of `size` values, of a new matrix of zeros.
template <typename Fill>
Matrix by_head(const Call& call, const AttentionShape& shape, size_t size, const Fill& fill) {
  return by_row(call, shape.heads * size, [&](size_t row, std::span<double> y) {
    const VisibleKeys visible = visible_keys(shape, call.timeline, row);
    for (size_t head = 0; head < shape.heads; ++head)
      fill(row, head, visible, y.subspan(head * size, size));
  });
}

Matrix compute(const Embed& op, const Call& call) {
  return by_row(call, op.table.cols, [&](size_t row, std::span<double> y) {
    const auto entry = dequantize_row(op.table, static_cast<size_t>(call.timeline[row].token));
    for (size_t i = 0; i < y.size(); ++i) y[i] = op.scale * entry[i];
  });
}

Matrix compute(const RmsNorm& op, const Call& call) {
  const std::vector<double> gain = op.gains();
  return by_row(call, call.input(0).cols, [&](size_t row, std::span<double> y) {
    for (size_t start = 0; start < y.size(); start += gain.size()) {
      const auto x = call.input(0)[row].subspan(start, gain.size());
      const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + op.eps);
      for (size_t i = 0; i < x.size(); ++i) y[start + i] = gain[i] * x[i] / rms;
    }
  });
}

Matrix compute(const Linear& op, const Call& call) {
  Matrix y(call.rows, op.weight.rows);
  call.compute.project(call.input(0), op.weight, Weights::AsTheyAre, y);
  if (op.bias.empty() && op.cap == 0) return y;
  const std::vector<double> bias = op.biases();
  call.compute.for_each(call.rows, [&](size_t row) {
    for (size_t i = 0; i < y.cols; ++i) y[row][i] = soft_cap(y[row][i] + bias[i], op.cap);
  });
  return y;
}

Matrix compute(const Rope& op, const Call& call) {
  return by_row(call, call.input(0).cols, [&](size_t row, std::span<double> y) {
    const auto x = call.input(0)[row];
    std::ranges::copy(x, y.begin());
    for (size_t pair = 0; pair < op.frequencies.size(); ++pair) {
      const double angle = call.timeline[row].position * op.frequencies[pair];
      const double cos = op.magnitude * std::cos(angle);
      const double sin = op.magnitude * std::sin(angle);
      const auto [a, b] = op.columns(pair);
      for (size_t head = 0; head < y.size(); head += op.head_dim) {
        y[head + a] = x[head + a] * cos - x[head + b] * sin;
        y[head + b] = x[head + a] * sin + x[head + b] * cos;
      }
    }
  });
}

Matrix compute(const Scores& op, const Call& call) {
  const auto fill = [&](size_t row, size_t head, const VisibleKeys& visible, std::span<double> y) {
    const auto scores = head_scores(op.shape, call.input(0)[row], call.input(1), visible, head);
    std::ranges::copy(scores, &y[visible.first_column]);
  };
  return by_head(call, op.shape, call.timeline.longest(), fill);
}

Matrix compute(const Softmax& op, const Call& call) {
  const auto fill = [&](size_t row, size_t head, const VisibleKeys& visible, std::span<double> y) {
    const size_t first = head * y.size() + visible.first_column;
    const auto scores = call.input(0)[row].subspan(first, visible.rows.size());
    std::ranges::copy(softmax(scores), &y[visible.first_column]);
  };
  return by_head(call, op.shape, call.timeline.longest(), fill);
}

Matrix compute(const Attention& op, const Call& call) {
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (call.compute.products != &scalar_products &&
      std::ranges::all_of(call.input(2).values, is_finite))
    return attend_in_blocks(op, call);
  const auto fill = [&](size_t row, size_t head, const VisibleKeys& visible, std::span<double> y) {
    const auto p = softmax(head_scores(op.shape, call.input(0)[row], call.input(1), visible, head));
    for (size_t j = 0; j < p.size(); ++j) {
      const auto v = op.shape.kv_head_of(call.input(2)[visible.rows[j]], head);
      for (size_t i = 0; i < y.size(); ++i) y[i] += p[j] * v[i];
    }
  };
  return by_head(call, op.shape, op.shape.head_dim, fill);
}

Matrix compute(const Add& /*op*/, const Call& call) {
  return by_row(call, call.input(0).cols, [&](size_t row, std::span<double> y) {
    for (size_t i = 0; i < y.size(); ++i) y[i] = call.input(0)[row][i] + call.input(1)[row][i];
  });
}

Matrix compute(const GatedActivation& op, const Call& call) {
  return by_row(call, call.input(0).cols, [&](size_t row, std::span<double> y) {
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] = activate(op.kind, call.input(0)[row][i]) * call.input(1)[row][i];
    }
  });
}

}  // namespace

std::vector<double> RmsNorm::gains() const {
  std::vector<double> values = dequantize_row(gain, 0);
  for (double& value : values) value += gain_offset;
  return values;
}

std::vector<double> Linear::biases() const {
  return bias.empty() ? std::vector<double>(weight.rows) : dequantize_row(bias, 0);
}

bool reads_history(const Op& op, size_t input) {
  return input > 0 && (std::holds_alternative<Scores>(op) || std::holds_alternative<Attention>(op));
}

const AttentionShape* attention_shape(const Op& op) {
  return std::visit(
      [](const auto& one) -> const AttentionShape* {
        if constexpr (requires { one.shape; }) return &one.shape;
        return nullptr;
      },
      op);
}

AttentionShape* attention_shape(Op& op) {
  return const_cast<AttentionShape*>(attention_shape(std::as_const(op)));
}

Matrix evaluate(const Op& op, const Call& call) {
  return std::visit([&](const auto& one) { return compute(one, call); }, op);
}

VisibleKeys visible_keys(const AttentionShape& shape, const Timeline& timeline, size_t row) {
  const std::vector<size_t> history = timeline.history(row);
  const size_t seen = shape.window == 0 ? history.size() : std::min(history.size(), shape.window);
  VisibleKeys visible{{history.end() - static_cast<ptrdiff_t>(seen), history.end()},
                      history.size() - seen};
  if (shape.remask) shape.remask(row, visible.rows);
  return visible;
}

std::vector<double> head_scores(const AttentionShape& shape, std::span<const double> query_row,
                                const Matrix& keys, const VisibleKeys& visible, size_t head) {
  std::vector<double> scores;
  scores.reserve(visible.rows.size());
  for (const size_t key : visible.rows) {
    const double product = dot(shape.head_of(query_row, head), shape.kv_head_of(keys[key], head));
    scores.push_back(soft_cap(shape.scale * product, shape.cap));
  }
  return scores;
}

std::vector<double> softmax(std::span<const double> scores) {
  const double highest = *std::ranges::max_element(scores);
  std::vector<double> p(scores.size());
  double total = 0;
  for (size_t j = 0; j < p.size(); ++j) total += p[j] = std::exp(scores[j] - highest);
  for (double& probability : p) probability /= total;
  return p;
}

double soft_cap(double x, double cap) { return cap == 0 ? x : cap * std::tanh(x / cap); }

double activate(Activation kind, double x) {
  using std::numbers::pi;
  switch (kind) {
    case Activation::Silu: return x / (1 + std::exp(-x));
    case Activation::Gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::GeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
  }
  return NAN;
}

}  // namespace lockstep::reference
