#include "harness/judge/noise_terms.hpp"
#include "reference/attention_blocks.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

constexpr double largest_score_error = 30;  // keeps exp() of it finite

template <typename Task>
void for_each_head(const AttentionShape& shape, const Call& call, const Task& task) {
  call.compute.for_each(call.rows, [&](size_t row) {
    const VisibleKeys visible = visible_keys(shape, call.timeline, row);
    for (size_t head = 0; head < shape.heads; ++head) task(row, head, visible);
  });
}

// For an engine that rounds scores by `u`. `terms` is the sum of (q k)^2, and `tied` that of the
// terms' ties.
double score_noise(const AttentionShape& shape, double terms, double tied, double score, double u) {
  const double relative = std::sqrt(square(u) + square(e) * static_cast<double>(shape.head_dim));
  const double noise = product_noise(square(shape.scale) * terms, score, relative, shape.cap, u);
  return tied == 0 ? noise : combined(noise, shape.scale * std::sqrt(tied));
}

double squared_terms(std::span<const double> a, std::span<const double> b) {
  double terms = 0;
#pragma omp simd reduction(+ : terms)
  for (size_t i = 0; i < a.size(); ++i) terms += square(a[i] * b[i]);
  return terms;
}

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

class BlockNoise {
 public:
  BlockNoise(const AttentionShape& shape, const Subject& subject, const AttentionBlock& block)
      : shape_(shape),
        subject_(subject),
        block_(block),
        u_(product_roundoff(subject.numerics)),
        probability_u_(std::max(u_, info(subject.leeway.probabilities).roundoff)),
        may_underflow_(subject.numerics.precision == Precision::F16 ||
                       subject.leeway.probabilities == Precision::F16),
        p_(block.by_key()),
        moved_(p_),
        own_(p_),
        lost_(may_underflow_ ? p_ : Matrix()) {}

  void fill(Matrix& noise) {
    weigh_keys();
    const Matrix v = finite(block_.values(subject_.call.input(2)));
    const Matrix spread = block_.product(own_, squared(v));
    const Matrix pulled = block_.product(moved_, v);
    const Matrix underflow = may_underflow_ ? block_.product(lost_, v) : Matrix();
    const Matrix* ties = subject_.leeway.ties_of(2);
    const Matrix tied =
        ties != nullptr ? block_.product(squared(p_), squared(block_.values(*ties))) : Matrix();
    for (size_t row = block_.rows().begin; row < block_.rows().end; ++row) {
      const auto y = shape_.head_of(subject_.y[row], block_.head());
      const auto n = static_cast<double>(block_.seen_by(row).size());
      double all_moved = 0;
      for (const double moved : moved_[row]) all_moved += moved;
      const double of_result = rounding(u_, n) + square(e * n / 4);
      for (size_t i = 0; i < y.size(); ++i) {
        // With m the movement of a probability, this holds the sum of m^2 (v - y)^2, multiplied
        // out.
        const double of_keys =
            std::max(0.0, spread[row][i] - 2 * y[i] * pulled[row][i] + all_moved * square(y[i]));
        noise[row][block_.head() * y.size() + i] = std::sqrt(
            of_keys + of_result * square(y[i]) + (may_underflow_ ? square(underflow[row][i]) : 0) +
            (ties != nullptr ? tied[row][i] : 0) +
            (subject_.leeway.f16_value_sum ? running_sum_variance(row, v[i]) : 0));
      }
      if (subject_.leeway.rotated_values)
        spread_over(noise[row].subspan(block_.head() * y.size(), y.size()));
    }
  }

 private:
  double rounding(double u, double keys) const {
    return square(u) + square(e) * (static_cast<double>(shape_.head_dim) + keys);
  }

  void weigh_keys() {
    const Numerics& numerics = subject_.numerics;
    const double score_u =
        numerics.eager_attention || numerics.precision == Precision::Tf32 ? u_ : 0;
    const Matrix q = block_.queries(subject_.call.input(0));
    const Matrix k = block_.keys(subject_.call.input(1));
    const Matrix dots = block_.product(q, k);
    const Matrix terms = block_.product(squared(q), squared(k));
    const Matrix tied = tied_terms(q, k);
    for (size_t row = block_.rows().begin; row < block_.rows().end; ++row) {
      const std::vector<double> s = block_.scores_of(row, dots);
      const std::vector<double> p = softmax(s);
      const double of_probability = rounding(probability_u_, static_cast<double>(s.size()));
      for (size_t j = 0; j < s.size(); ++j) {
        const size_t key = block_.column_of(block_.seen_by(row)[j]);
        const double shift = score_noise(shape_, terms[row][key], tied[row][key], s[j], score_u);
        const double moved = square(p[j] * std::expm1(std::min(largest_score_error, shift)));
        const double lost = underflow_of(p[j]);
        p_[row][key] += p[j];
        moved_[row][key] += moved;
        own_[row][key] += of_probability * square(p[j]) + square(lost) + moved;
        if (lost > 0) lost_[row][key] += lost;
      }
    }
  }

  Matrix tied_terms(const Matrix& q, const Matrix& k) const {
    const Leeway& leeway = subject_.leeway;
    Matrix tied = leeway.ties_of(0) == nullptr
                      ? block_.by_key()
                      : block_.product(squared(block_.queries(*leeway.ties_of(0))), squared(k));
    if (leeway.ties_of(1) == nullptr) return tied;
    const Matrix of_keys = block_.product(squared(q), squared(block_.keys(*leeway.ties_of(1))));
    for (size_t i = 0; i < tied.values.size(); ++i) tied.values[i] += of_keys.values[i];
    return tied;
  }

  // What f16 may lose of a subnormal probability. Behind a sink these all err the same way.
  double underflow_of(double probability) const {
    if (!may_underflow_ || probability >= smallest_normal_f16) return 0;
    return subject_.numerics.flush_to_zero ? probability : std::min(probability, 0x1p-25);
  }

  // One column, summed key by key in f16 and rescaled at each new highest score. An addition loses
  // at most the addend, and addends of one sign may all be rounded the same way.
  double running_sum_variance(size_t row, std::span<const double> v) const {
    double sum = 0;
    double highest = 0;
    double variance = 0;
    double one_way = 0;
    for (const size_t key : block_.seen_by(row)) {
      const double p = p_[row][block_.column_of(key)];
      if (p > highest) variance += square(f16_roundoff * sum);
      highest = std::max(highest, p);
      const double addend = p * v[block_.column_of(key)];
      sum += addend;
      const double error =
          std::min(std::abs(addend), std::max(f16_roundoff * std::abs(sum), 0x1p-25 * highest));
      variance += square(error);
      one_way += std::copysign(error, addend);
    }
    return variance + square(one_way / 3);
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

void predict_for(const Scores& op, const Subject& subject, Matrix& noise) {
  const Call& call = subject.call;
  const AttentionShape& shape = op.shape;
  const Matrix* query_ties = subject.leeway.ties_of(0);
  const Matrix* key_ties = subject.leeway.ties_of(1);
  std::ranges::fill(noise.values, not_judged);
  for_each_head(shape, call, [&](size_t row, size_t head, const VisibleKeys& visible) {
    const auto q = shape.head_of(call.input(0)[row], head);
    size_t i = head * call.timeline.longest() + visible.first_column;
    for (const size_t key : visible.rows) {
      const auto k = shape.kv_head_of(call.input(1)[key], head);
      double tied = 0;
      if (query_ties != nullptr) tied += squared_terms(shape.head_of((*query_ties)[row], head), k);
      if (key_ties != nullptr) tied += squared_terms(q, shape.kv_head_of((*key_ties)[key], head));
      noise[row][i] = score_noise(shape, squared_terms(q, k), tied, subject.y[row][i],
                                  product_roundoff(subject.numerics));
      ++i;
    }
  });
}

void predict_for(const Softmax& op, const Subject& subject, Matrix& noise) {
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
    for (size_t j = 0; j < s.size(); ++j) {
      const double shift = std::min(largest_score_error, u * std::abs(s[j]) + std::sqrt(shared));
      noise[row][first + j] = p[j] * combined(u, 2 * e, e * std::sqrt(n), e * n / 4,
                                              e * (highest - s[j]), std::expm1(shift));
    }
  });
}

void predict_for(const Attention& op, const Subject& subject, Matrix& noise) {
  for_each_block(op, subject.call, [&](const AttentionBlock& block) {
    BlockNoise(op.shape, subject, block).fill(noise);
  });
}

}  // namespace lockstep::noise
