#pragma once

#include "base/error.hpp"
#include "reference/ops/call.hpp"

namespace lockstep::reference {

struct AttentionShape {
  size_t heads = 0;
  size_t kv_heads = 0;
  size_t head_dim = 0;
  double scale = 1;
  double cap = 0;
  size_t window = 0;  // unless it is 0, a row sees only this many keys, up to its own
  size_t chunk = 0;   // unless it is 0, a row sees only the keys in its own stretch of this size
  size_t other_value_dim = 0;       // unless it is 0, values have heads of this size
  std::vector<double> sinks = {};   // by head, the score of one more key, whose value is 0
  std::vector<double> slopes = {};  // by head, what ALiBi takes off a score for each step back
  bool has_engines_order = false;   // of the columns of Q and K, which replay then never reorders
  // The engine weighs the latent that V is made from, and multiplies only that sum by V's matrix.
  bool weighs_latent = false;
  // If not, a row sees every key of its sequence, as in an encoder or in cross-attention.
  bool is_causal = true;

  size_t value_dim() const { return other_value_dim == 0 ? head_dim : other_value_dim; }
  double sink_of(size_t head) const { return sinks.empty() ? -HUGE_VAL : sinks[head]; }

  std::span<const double> head_of(std::span<const double> row, size_t head) const {
    return row.subspan(head * head_dim, head_dim);
  }
  std::span<const double> kv_head_of(std::span<const double> row, size_t head) const {
    return head_of(row, head / (heads / kv_heads));
  }
  std::span<const double> value_head_of(std::span<const double> row, size_t head) const {
    return row.subspan(head / (heads / kv_heads) * value_dim(), value_dim());
  }
  Operands operands() const {
    Operands all{{{"scale", scale}, {"cap", cap}, {"window", window}}};
    if (chunk > 0) all.settings["chunk"] = chunk;
    if (!sinks.empty()) all.vectors["sinks"] = sinks;
    if (!slopes.empty()) all.constants["slopes"] = slopes;
    return all;
  }
};

// The keys that a row attends to: their rows, and the first one's column among the scores.
struct VisibleKeys {
  std::vector<size_t> rows;
  size_t first_column = 0;
};

inline VisibleKeys visible_keys(const AttentionShape& shape, const Call& call, size_t row) {
  if (!shape.is_causal) {
    const int32_t sequence = call.timeline[row].sequence;
    const auto keys =
        (call.other_stream != nullptr ? *call.other_stream : call.timeline).rows_of(sequence);
    if (keys.empty()) throw Error("sequence {} has no keys to attend to", sequence);
    return {{keys.begin(), keys.end()}};
  }
  const std::vector<size_t> history = call.timeline.history(row);
  size_t seen = shape.chunk == 0 ? history.size() : (history.size() - 1) % shape.chunk + 1;
  if (shape.window > 0) seen = std::min(seen, shape.window);
  if (call.mask != nullptr) return {call.mask->at(row), history.size() - seen};
  return {{history.end() - static_cast<ptrdiff_t>(seen), history.end()}, history.size() - seen};
}

inline std::vector<double> head_scores(const AttentionShape& shape,
                                       std::span<const double> query_row, const Matrix& keys,
                                       const VisibleKeys& visible, size_t head) {
  std::vector<double> scores;
  scores.reserve(visible.rows.size());
  for (const size_t key : visible.rows) {
    const double product = dot(shape.head_of(query_row, head), shape.kv_head_of(keys[key], head));
    scores.push_back(soft_cap(shape.scale * product, shape.cap));
    if (!shape.slopes.empty())
      scores.back() -=
          shape.slopes[head] * static_cast<double>(visible.rows.size() - scores.size());
  }
  return scores;
}

inline std::vector<double> softmax(std::span<const double> scores, double sink = -HUGE_VAL) {
  const double highest = std::max(*std::ranges::max_element(scores), sink);
  std::vector<double> p(scores.size());
  double total = std::exp(sink - highest);
  for (size_t j = 0; j < p.size(); ++j) total += p[j] = std::exp(scores[j] - highest);
  for (double& probability : p) probability /= total;
  return p;
}

// Calls fill(row, head, visible keys, y) for each head, of `size` values, of a new matrix of zeros.
template <typename Fill>
Matrix by_head(const Call& call, const AttentionShape& shape, size_t size, const Fill& fill) {
  return call.by_row(shape.heads * size, [&](size_t row, std::span<double> y) {
    const VisibleKeys visible = visible_keys(shape, call, row);
    for (size_t head = 0; head < shape.heads; ++head)
      fill(row, head, visible, y.subspan(head * size, size));
  });
}

// soft_cap(scale * q . k) for each visible key, and 0 for the rest
struct Scores {
  static inline const Signature signature{
      "scores", {{"q"}, {"k", Reads::EarlierRowsToo}}, OpKind::Attention};

  AttentionShape shape;

  Matrix formula(const Call& call) const {
    if (auto product = call.compute.products->score(shape, call)) return std::move(*product);
    const auto fill = [&](size_t row, size_t head, const VisibleKeys& visible,
                          std::span<double> y) {
      const auto scores = head_scores(shape, call.input(0)[row], call.input(1), visible, head);
      std::ranges::copy(scores, &y[visible.first_column]);
    };
    return by_head(call, shape, call.timeline.longest(), fill);
  }

  Operands operands() const { return shape.operands(); }
};

// exp(s) / sum(exp(s)) over the visible keys, and 0 for the rest
struct Softmax {
  static inline const Signature signature{"softmax", {{"scores"}}};

  AttentionShape shape;

  Matrix formula(const Call& call) const {
    const auto fill = [&](size_t row, size_t head, const VisibleKeys& visible,
                          std::span<double> y) {
      const size_t first = head * y.size() + visible.first_column;
      const auto scores = call.input(0)[row].subspan(first, visible.rows.size());
      std::ranges::copy(softmax(scores), &y[visible.first_column]);
    };
    return by_head(call, shape, call.timeline.longest(), fill);
  }

  Operands operands() const { return {{{"window", shape.window}}}; }
};

// The sum over visible keys of softmax(scores) * v
struct Attention {
  static inline const Signature signature{
      "attention",
      {{"q"}, {"k", Reads::EarlierRowsToo}, {"v", Reads::EarlierRowsToo}},
      OpKind::Attention};

  AttentionShape shape;

  Matrix formula(const Call& call) const {
    if (auto product = call.compute.products->attend(shape, call)) return std::move(*product);
    const auto fill = [&](size_t row, size_t head, const VisibleKeys& visible,
                          std::span<double> y) {
      const auto p = softmax(head_scores(shape, call.input(0)[row], call.input(1), visible, head),
                             shape.sink_of(head));
      for (size_t j = 0; j < p.size(); ++j) {
        const auto v = shape.value_head_of(call.input(2)[visible.rows[j]], head);
        for (size_t i = 0; i < y.size(); ++i) y[i] += p[j] * v[i];
      }
    };
    return by_head(call, shape, shape.value_dim(), fill);
  }

  Operands operands() const { return shape.operands(); }
};

}  // namespace lockstep::reference
