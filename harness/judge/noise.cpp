#include "harness/judge/noise.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

using namespace reference;

constexpr double e = 0x1p-24;  // the roundoff of f32, in which every engine accumulates
constexpr double f16_roundoff = 0x1p-11;
constexpr double smallest_normal_f16 = 0x1p-14;
constexpr double largest_score_error = 30;  // keeps exp() of it finite

double square(double x) { return x * x; }

// Independent errors add in quadrature. Squares of f32 values cannot overflow an f64.
template <typename... Terms>
double combined(Terms... terms) {
  return std::sqrt((square(terms) + ...));
}

double floor_of(const Numerics& numerics) {
  if (numerics.precision != Precision::F16) return 1e-37;
  return numerics.flush_to_zero ? smallest_normal_f16 : 0x1p-24;
}

// For a sum whose terms have squares that add up to `terms`, and that gives `y` after any soft cap.
// A cap flattens the sum's error, and rounds three times itself; its tanh may cancel near 0.
double product_noise(double terms, double y, double relative, double cap, double u) {
  if (cap == 0) return relative * std::sqrt(terms + square(y));
  const double slope = 1 - square(y / cap);
  return combined(relative * std::sqrt(square(slope) * terms + square(y)), u * y, e * cap);
}

// Each function fills `noise_`, which starts as zeros.
class NoiseModel {
 public:
  NoiseModel(const Call& call, const Matrix& exact, const Numerics& numerics)
      : call_(call),
        y_(exact),
        numerics_(numerics),
        u_(storage_roundoff(numerics)),
        product_u_(std::max(e, info(numerics.precision).roundoff)),
        t_(floor_of(numerics)),
        noise_(exact.rows, exact.cols) {}

  Matrix of(const Op& op) {
    std::visit([this](const auto& one) { predict(one); }, op);
    for_each_element([&](size_t row, size_t i) {
      return noise_[row][i] == not_judged ? not_judged : combined(noise_[row][i], t_);
    });
    return std::move(noise_);
  }

 private:
  template <typename Formula>
  void for_each_element(const Formula& formula) {
    call_.compute.for_each(y_.rows, [&](size_t row) {
      for (size_t i = 0; i < y_.cols; ++i) noise_[row][i] = formula(row, i);
    });
  }

  template <typename Task>
  void for_each_head(const AttentionShape& shape, const Task& task) {
    call_.compute.for_each(y_.rows, [&](size_t row) {
      const VisibleKeys visible = visible_keys(shape, call_.timeline, row);
      for (size_t head = 0; head < shape.heads; ++head) task(row, head, visible);
    });
  }

  void predict(const Embed& /*op*/) {
    for_each_element([&](size_t row, size_t i) { return u_ * std::abs(y_[row][i]); });
  }

  void predict(const RmsNorm& op) {
    const std::vector<double> gain = op.gains();
    const size_t width = gain.size();
    call_.compute.for_each(y_.rows, [&](size_t row) {
      for (size_t start = 0; start < y_.cols; start += width) {
        const double lost = swamped_share(call_.input(0)[row].subspan(start, width));
        const double relative = combined(u_, 2 * e, e * std::sqrt(width) / 4, lost / 4);
        for (size_t i = 0; i < width; ++i) {
          noise_[row][start + i] = combined(relative * y_[row][start + i], t_ * gain[i]);
        }
      }
    });
  }

  // The share of a sum of squares in terms so small that a running f32 sum may drop them.
  static double swamped_share(std::span<const double> x) {
    double total = 0;
    for (const double value : x) total += square(value);
    double small = 0;
    for (const double value : x) small += square(value) < 4 * e * total ? square(value) : 0;
    return small == 0 ? 0 : small / total;
  }

  void predict(const Linear& op) {
    Matrix squares(y_.rows, op.weight.cols);
    for (size_t row = y_.rows.begin; row < y_.rows.end; ++row) {
      std::ranges::transform(call_.input(0)[row], squares[row].begin(), square);
    }
    call_.compute.for_each_tile(op.weight, [&](Matrix& weights) {
      for (double& weight : weights.values) weight *= weight;
      call_.compute.products->multiply(squares, weights, noise_);
    });
    const auto width = static_cast<double>(op.weight.cols);
    const double summing =
        e * (std::sqrt(width) + (numerics_.truncating_accumulator ? width / 16 : 0));
    const double parts = std::max(1.0, static_cast<double>(numerics_.split_k) / 2);
    const double relative = combined(product_u_, summing) * std::sqrt(parts);
    const std::vector<double> bias = op.biases();
    for_each_element([&](size_t row, size_t i) {
      return product_noise(noise_[row][i] + square(bias[i]), y_[row][i], relative, op.cap, u_);
    });
  }

  void predict(const Rope& op) {
    call_.compute.for_each(y_.rows, [&](size_t row) {
      const auto y = y_[row];
      for (size_t i = 0; i < y.size(); ++i) noise_[row][i] = u_ * std::abs(y[i]);
      for (size_t pair = 0; pair < op.frequencies.size(); ++pair) {
        // An f32 frequency that comes from a recurrence is off by one rounding for each pair.
        const double angle = call_.timeline[row].position * op.frequencies[pair];
        const double relative =
            combined(u_, op.magnitude == 1 ? 0 : e, e * angle * static_cast<double>(1 + pair));
        const auto [a, b] = op.columns(pair);
        for (size_t head = 0; head < y.size(); head += op.head_dim) {
          noise_[row][head + a] = noise_[row][head + b] =
              relative * combined(y[head + a], y[head + b]);
        }
      }
    });
  }

  // The noise of one score, for an engine that rounds it by `u`.
  double score_noise(const AttentionShape& shape, size_t row, size_t head, size_t key, double score,
                     double u) const {
    const auto q = shape.head_of(call_.input(0)[row], head);
    const auto k = shape.kv_head_of(call_.input(1)[key], head);
    double terms = 0;
#pragma omp simd reduction(+ : terms)
    for (size_t i = 0; i < q.size(); ++i) terms += square(q[i] * k[i]);
    const double relative = std::sqrt(square(u) + square(e) * static_cast<double>(q.size()));
    return product_noise(square(shape.scale) * terms, score, relative, shape.cap, u);
  }

  void predict(const Scores& op) {
    std::ranges::fill(noise_.values, not_judged);
    for_each_head(op.shape, [&](size_t row, size_t head, const VisibleKeys& visible) {
      size_t i = head * call_.timeline.longest() + visible.first_column;
      for (const size_t key : visible.rows) {
        noise_[row][i] = score_noise(op.shape, row, head, key, y_[row][i], product_u_);
        ++i;
      }
    });
  }

  void predict(const Softmax& op) {
    for_each_head(op.shape, [&](size_t row, size_t head, const VisibleKeys& visible) {
      const size_t first = head * call_.timeline.longest() + visible.first_column;
      const auto s = call_.input(0)[row].subspan(first, visible.rows.size());
      const auto p = y_[row].subspan(first, s.size());
      const auto n = static_cast<double>(s.size());
      const double highest = std::ranges::max(s);
      // The recorded scores may be rounded copies of those that the softmax saw.
      double shared = 0;
      for (size_t j = 0; j < s.size(); ++j) shared += square(p[j] * u_ * s[j]);
      for (size_t j = 0; j < s.size(); ++j) {
        const double shift = std::min(largest_score_error, u_ * std::abs(s[j]) + std::sqrt(shared));
        noise_[row][first + j] = p[j] * combined(u_, 2 * e, e * std::sqrt(n), e * n / 4,
                                                 e * (highest - s[j]), std::expm1(shift));
      }
    });
  }

  void predict(const Attention& op) {
    const size_t d = op.shape.head_dim;
    const bool rounds_scores = numerics_.eager_attention || numerics_.precision == Precision::Tf32;
    for_each_head(op.shape, [&](size_t row, size_t head, const VisibleKeys& visible) {
      const auto s = head_scores(op.shape, call_.input(0)[row], call_.input(1), visible, head);
      const auto p = softmax(s);
      const auto y = op.shape.head_of(y_[row], head);
      const auto n = static_cast<double>(s.size());
      const double rounding = square(product_u_) + square(e) * (static_cast<double>(d) + n);
      const auto variance = noise_[row].subspan(head * d, d);
      std::vector<double> underflow(d);
      for (size_t j = 0; j < s.size(); ++j) {
        const double shift =
            score_noise(op.shape, row, head, visible.rows[j], s[j], rounds_scores ? product_u_ : 0);
        const double moved = p[j] * std::expm1(std::min(largest_score_error, shift));
        const double lost = underflow_of(p[j]);
        const auto v = op.shape.kv_head_of(call_.input(2)[visible.rows[j]], head);
        for (size_t i = 0; i < d; ++i) {
          variance[i] += (rounding * square(p[j]) + square(lost)) * square(v[i]) +
                         square(moved * (v[i] - y[i]));
          underflow[i] += lost * v[i];
        }
      }
      for (size_t i = 0; i < d; ++i) {
        const double swamping = e * n / 4;
        variance[i] = std::sqrt(variance[i] + (rounding + square(swamping)) * square(y[i]) +
                                square(underflow[i]));
      }
    });
  }

  // What f16 may lose of a subnormal probability. Behind a sink these all err the same way.
  double underflow_of(double probability) const {
    if (numerics_.precision != Precision::F16 || probability >= smallest_normal_f16) return 0;
    return numerics_.flush_to_zero ? probability : std::min(probability, 0x1p-25);
  }

  void predict(const Add& /*op*/) {
    for_each_element([&](size_t row, size_t i) {
      return u_ * combined(call_.input(0)[row][i], call_.input(1)[row][i]);
    });
  }

  void predict(const GatedActivation& op) {
    for_each_element([&](size_t row, size_t i) {
      const double gate = call_.input(0)[row][i];
      const double up = call_.input(1)[row][i];
      // GELU computes 1 + erf or 1 + tanh, which cancels at negative inputs.
      const double cancelled = op.kind == Activation::Silu ? 0 : 4 * e * gate * up;
      return combined(y_[row][i] * combined(u_, e * (2 + std::abs(gate))),
                      t_ * up * (1 + std::abs(gate)), cancelled,
                      numerics_.f16_activation_table ? up * table_error(op.kind, gate) : 0);
    });
  }

  // A look-up table takes the gate as an f16 and holds f16 results.
  static double table_error(Activation kind, double gate) {
    const double looked_up = activate(kind, round_to(Precision::F16, static_cast<float>(gate)));
    return combined(looked_up - activate(kind, gate), f16_roundoff * looked_up, 0x1p-25);
  }

  const Call& call_;
  const Matrix& y_;
  const Numerics& numerics_;
  double u_;          // of a stored value
  double product_u_;  // of the inputs and results of matrix products
  double t_;          // the floor: what underflow may lose
  Matrix noise_;
};

}  // namespace

double storage_roundoff(const Numerics& numerics) {
  // tf32 touches only products, and an f64 run is held to f32, in which traces are stored.
  return numerics.precision == Precision::Tf32 ? e : std::max(e, info(numerics.precision).roundoff);
}

Matrix predict_noise(const Op& op, const Call& call, const Matrix& exact,
                     const Numerics& numerics) {
  return NoiseModel(call, exact, numerics).of(op);
}

}  // namespace lockstep
