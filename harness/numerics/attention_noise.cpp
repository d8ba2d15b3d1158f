#include <numeric>
#include <unordered_map>

#include "base/dense_math.hpp"
#include "harness/numerics/op_noise.hpp"
#include "harness/products/attention_blocks.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

constexpr double largest_score_error = 30;  // keeps exp() of it finite

template <typename Task>
void for_each_head(const AttentionShape& shape, const Call& call, const Task& task) {
  call.compute.for_each(call.rows, [&](size_t row) {
    const VisibleKeys visible = visible_keys(shape, call, row);
    for (size_t head = 0; head < shape.heads; ++head) task(row, head, visible);
  });
}

// The variance of a score, for an engine that rounds scores by `u`.
struct ScoreNoise {
  ScoreNoise(const AttentionShape& shape, double roundoff, double term_roundoff)
      : scale_squared(square(shape.scale)),
        relative(std::sqrt(square(roundoff) + square(e) * static_cast<double>(shape.head_dim))),
        weight_of_terms(scale_squared * (1 + square(term_roundoff / relative))),
        cap(shape.cap),
        u(roundoff) {}

  // `terms` is the sum of (q k)^2.
  double operator()(double terms, double score) const {
    return product_variance(weight_of_terms * terms, score, relative, cap, u);
  }

  double scale_squared;
  double relative;
  double weight_of_terms;
  double cap;
  double u;
};

// A value that is not finite fails whatever the noise, and must not spread to rows that mask it.
Matrix finite(Matrix values) {
  for (double& value : values.values) value = std::isfinite(value) ? value : 0;
  return values;
}

Matrix squared(Matrix values) {
  for (double& value : values.values) value *= value;
  return values;
}

// A sum that is taken in a rotated basis errs alike in all of a head's columns.
void spread_over(std::span<double> head) {
  double mean_square = 0;
  for (const double noise : head) mean_square += square(noise) / static_cast<double>(head.size());
  for (double& noise : head) noise = std::sqrt(square(noise) + mean_square);
}

// From the variance of each score to the square of how far that moves its probability.
LOCKSTEP_FOR_EACH_CPU void move_probabilities(std::span<double> variances, const double* p) {
  constexpr double small = 1e-8;  // expm1 of its root is that root, near enough
  double* moved = variances.data();
  double largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < variances.size(); ++i) {
    const double variance = moved[i];
    moved[i] = p[i] > 0 ? variance : 0;
    largest = moved[i] > largest ? moved[i] : largest;
  }
  for (size_t i = 0; largest > small && i < variances.size(); ++i) {
    const double shift = std::sqrt(moved[i]);
    const double grown =
        square(dense_exp(shift < largest_score_error ? shift : largest_score_error) - 1);
    moved[i] = moved[i] > small ? grown : moved[i];
  }
  for (size_t i = 0; i < variances.size(); ++i) moved[i] *= square(p[i]);
}

// Each score is off by `u` of itself and by `shared`, and each probability by `own` of itself.
LOCKSTEP_FOR_EACH_CPU void noise_of_probabilities(std::span<const double> s, const double* p,
                                                  double highest, double u, double shared,
                                                  double own, double* noise) {
  for (size_t j = 0; j < s.size(); ++j) {
    const double shift = u * std::abs(s[j]) + shared;
    const double grown = dense_exp(shift < largest_score_error ? shift : largest_score_error) - 1;
    noise[j] = p[j] * combined(own, e * (highest - s[j]), grown);
  }
}

// For an engine that rounds scores by `u`.
Matrix score_variances(const AttentionShape& shape, const Subject& subject,
                       const AttentionBlock& block, const Matrix& q, const Matrix& k,
                       const Matrix& scores, double u) {
  const ScoreNoise of_score(shape, u, subject.rounding.term_roundoff);
  Matrix variances = block.product(squared(q), squared(k));
  std::ranges::transform(variances.values, scores.values, variances.values.begin(), of_score);
  const auto add_ties = [&](const Matrix& of_queries, const Matrix& of_keys) {
    std::ranges::transform(
        variances.values, block.product(squared(of_queries), squared(of_keys)).values,
        variances.values.begin(),
        [&](double variance, double tied) { return variance + of_score.scale_squared * tied; });
  };
  if (const Matrix* ties = subject.ties_of(0)) add_ties(block.queries(*ties), k);
  if (const Matrix* ties = subject.ties_of(1)) add_ties(q, block.keys(*ties));
  return variances;
}

// For each key, the first that equals it. Empty if all differ, as they do under RoPE.
std::vector<size_t> first_equal_keys(const Matrix& keys) {
  std::unordered_map<std::string_view, size_t> by_bytes;
  std::vector<size_t> firsts;
  for (size_t key = keys.rows.begin; key < keys.rows.end; ++key) {
    const std::string_view bytes(reinterpret_cast<const char*>(keys[key].data()),
                                 keys[key].size_bytes());
    firsts.push_back(by_bytes.try_emplace(bytes, key).first->second);
  }
  return by_bytes.size() < firsts.size() ? firsts : std::vector<size_t>();
}

class BlockNoise {
 public:
  BlockNoise(const AttentionShape& shape, const Subject& subject, const AttentionBlock& block)
      : shape_(shape),
        subject_(subject),
        block_(block),
        u_(product_roundoff(subject.numerics)),
        probability_u_(std::max(u_, info(subject.rounding.probabilities).roundoff)),
        may_underflow_(subject.numerics.precision == Precision::F16 ||
                       subject.rounding.probabilities == Precision::F16) {}

  void fill(Matrix& noise) {
    weigh_keys();
    const Matrix v = finite(block_.values(subject_.call.input(2)));
    const Matrix spread = block_.product(own_, squared(v));
    const Matrix pulled = block_.product(moved_, v);
    const Matrix underflow = may_underflow_ ? block_.product(lost_, v) : Matrix();
    const SumVariance of_sum = subject_.rounding.value_sum;
    const Matrix* ties = subject_.ties_of(2);
    const Matrix tied = ties != nullptr ? variances_from(block_.values(*ties), v) : Matrix();
    for (size_t row = block_.rows().begin; row < block_.rows().end; ++row) {
      const auto y =
          subject_.y[row].subspan(block_.head() * shape_.value_dim(), shape_.value_dim());
      const auto n = static_cast<double>(block_.seen_by(row).size());
      const double all_moved = std::reduce(moved_[row].begin(), moved_[row].end());
      const double of_result = rounding(u_, n) + square(e * n / 4) + square(moved_by_sink(row));
      for (size_t i = 0; i < y.size(); ++i) {
        // A probability that is off by m moves y by m (v - y). The sum of those squares is
        // multiplied out here, so that matrix products can compute it.
        const double of_keys =
            std::max(0.0, spread[row][i] - 2 * y[i] * pulled[row][i] + all_moved * square(y[i]));
        noise[row][block_.head() * y.size() + i] = std::sqrt(
            of_keys + of_result * square(y[i]) + (may_underflow_ ? square(underflow[row][i]) : 0) +
            (ties != nullptr ? tied[row][i] : 0) +
            (of_sum != nullptr
                 ? of_sum(block_.seen_by(row), p_[row], block_.times_seen()[row], v[i])
                 : 0));
      }
      if (subject_.rounding.rotates() || shape_.weighs_latent)
        spread_over(noise[row].subspan(block_.head() * y.size(), y.size()));
    }
  }

 private:
  // What errors of these sizes in V do to the result. Those of a latent's sum shrink only as much
  // as that sum does, which is taken to be as much as the result is shorter than its values.
  Matrix variances_from(const Matrix& errors, const Matrix& v) const {
    if (!shape_.weighs_latent) return block_.product(squared(p_), squared(errors));
    Matrix variances = block_.product(p_, squared(errors));
    const Matrix of_values = block_.product(p_, squared(v));
    const Matrix of_result = squared(block_.product(p_, v));
    for (size_t row = variances.rows.begin; row < variances.rows.end; ++row) {
      const double whole = std::reduce(of_values[row].begin(), of_values[row].end());
      const double left = std::reduce(of_result[row].begin(), of_result[row].end());
      for (double& variance : variances[row]) variance *= whole > 0 ? left / whole : 1;
    }
    return variances;
  }

  double rounding(double u, double keys) const {
    return square(u) + square(e) * (static_cast<double>(shape_.head_dim) + keys);
  }

  // A sink's score is rounded like any other, and takes its share from all the values alike.
  double moved_by_sink(size_t row) const {
    if (shape_.sinks.empty()) return 0;
    const double share = 1 - std::reduce(p_[row].begin(), p_[row].end());
    return u_ * share * (std::abs(shape_.sinks[block_.head()]) - std::log(std::max(share, e)));
  }

  void weigh_keys() {
    const Matrix q = block_.queries(subject_.call.input(0));
    const Matrix k = block_.keys(subject_.call.input(1));
    own_ = block_.scores(q, k);
    const bool rounds_scores =
        subject_.numerics.eager_attention || subject_.numerics.precision == Precision::Tf32;
    moved_ = score_variances(shape_, subject_, block_, q, k, own_, rounds_scores ? u_ : 0);
    p_ = block_.probabilities(own_);
    const Matrix* query_ties = subject_.ties_of(0);
    const Matrix tied = query_ties != nullptr
                            ? block_.product(squared(block_.queries(*query_ties)), squared(k))
                            : Matrix();
    if (may_underflow_) lost_ = p_;
    for (double& lost : lost_.values) lost = underflow_of(lost);
    const std::vector<size_t> firsts = first_equal_keys(k);
    for (size_t row = block_.rows().begin; row < block_.rows().end; ++row) {
      move_probabilities(moved_[row], p_[row].data());
      if (query_ties != nullptr) move_together(row, tied[row]);
      const double of_probability =
          rounding(probability_u_, static_cast<double>(block_.seen_by(row).size()));
      std::ranges::transform(p_[row], moved_[row], own_[row].begin(), [=](double p, double moved) {
        return of_probability * square(p) + moved;
      });
      if (!firsts.empty()) round_alike(row, firsts);
    }
    for (size_t i = 0; i < lost_.values.size(); ++i) own_.values[i] += square(lost_.values[i]);
  }

  // Without RoPE, repeated text gives equal keys. Their scores and probabilities round alike, so
  // the errors of m of them add up to m times one, and not to its root.
  void round_alike(size_t row, std::span<const size_t> firsts) {
    std::vector<double> counts(firsts.size());
    for (const size_t key : block_.seen_by(row)) ++counts[firsts[key]];
    for (size_t key = 0; key < firsts.size(); ++key) {
      own_[row][key] *= counts[firsts[key]];
      moved_[row][key] *= counts[firsts[key]];
    }
  }

  // A tie in Q moves all the scores at once, so where tokens repeat their errors add up. This is
  // half of the Cauchy-Schwarz bound on that sum.
  void move_together(size_t row, std::span<const double> tied) {
    const auto p = p_[row];
    double variance = 0;
    for (size_t key = 0; key < p.size(); ++key) variance += p[key] > 0 ? p[key] * tied[key] : 0;
    for (size_t key = 0; key < p.size(); ++key)
      moved_[row][key] += p[key] * square(shape_.scale / 2) * variance;
  }

  // What f16 may lose of a subnormal probability. Where one key takes nearly all the attention (a
  // sink), thousands of others are this small, and their errors add up instead of cancelling.
  double underflow_of(double probability) const {
    if (!may_underflow_ || probability >= smallest_normal_f16) return 0;
    return subject_.numerics.flush_to_zero ? probability : std::min(probability, f16_underflow);
  }

  const AttentionShape& shape_;
  const Subject& subject_;
  const AttentionBlock& block_;
  double u_;
  double probability_u_;
  bool may_underflow_;
  // By row and key:
  Matrix p_;
  Matrix moved_;  // the square of how far the noise of its score moves a probability
  Matrix own_;    // what multiplies the square of a value
  Matrix lost_;
};

}  // namespace

void predict(const Scores& op, const Subject& subject, Matrix& noise) {
  const Call& call = subject.call;
  std::ranges::fill(noise.values, not_judged);
  for_each_block(op.shape, call, [&](const AttentionBlock& block) {
    const Matrix q = block.queries(call.input(0));
    const Matrix k = block.keys(call.input(1));
    Matrix sizes = score_variances(op.shape, subject, block, q, k, block.scores(q, k),
                                   product_roundoff(subject.numerics));
    for (double& size : sizes.values) size = std::sqrt(size);
    block.put_by_column(sizes, noise);
  });
}

void predict(const Softmax& op, const Subject& subject, Matrix& noise) {
  const Call& call = subject.call;
  const double u = storage_roundoff(subject.numerics);
  for_each_head(op.shape, call, [&](size_t row, size_t head, const VisibleKeys& visible) {
    const size_t first = head * call.timeline.longest() + visible.first_column;
    const auto s = call.input(0)[row].subspan(first, visible.rows.size());
    const auto p = subject.y[row].subspan(first, s.size());
    const auto n = static_cast<double>(s.size());
    const double highest = std::ranges::max(s);
    // The recorded scores may be rounded copies of those that the softmax saw.
    double shared = 0;
    for (size_t j = 0; j < s.size(); ++j) shared += square(p[j] * u * s[j]);
    noise_of_probabilities(s, p.data(), highest, u, std::sqrt(shared),
                           combined(u, 2 * e, e * std::sqrt(n), e * n / 4), &noise[row][first]);
  });
}

void predict(const Attention& op, const Subject& subject, Matrix& noise) {
  for_each_block(op.shape, subject.call, [&](const AttentionBlock& block) {
    BlockNoise(op.shape, subject, block).fill(noise);
  });
}

}  // namespace lockstep::noise
