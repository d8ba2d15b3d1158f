#include "harness/judge/noise.hpp"

#include <numeric>

#include "harness/judge/noise_terms.hpp"
#include "reference/dense_math.hpp"
#include "reference/dequantize.hpp"

namespace lockstep {
namespace {

using namespace noise;
using namespace reference;

double floor_of(const Numerics& numerics) {
  if (numerics.precision != Precision::F16) return 1e-37;
  return numerics.flush_to_zero ? smallest_normal_f16 : 0x1p-24;
}

LOCKSTEP_FOR_EACH_CPU void add_floor(std::span<double> noise, double floor) {
  // Far above the floor, the root would give the noise back unchanged.
  const double unaffected = floor * 0x1p28;
  const size_t count = noise.size();
  double least = HUGE_VAL;
#pragma omp simd reduction(min : least)
  for (size_t i = 0; i < count; ++i) {
    const double value = noise[i];
    least = value < least ? value : least;
  }
  for (size_t i = 0; least < unaffected && i < count; ++i)
    noise[i] = noise[i] == not_judged ? not_judged : combined(noise[i], floor);
}

LOCKSTEP_FOR_EACH_CPU void from_squared_terms(std::span<double> terms, const double* bias,
                                              const double* y, double relative, double cap,
                                              double u) {
  for (size_t i = 0; i < terms.size(); ++i)
    terms[i] = std::sqrt(product_variance(terms[i] + square(bias[i]), y[i], relative, cap, u));
}

// Each function fills `noise_`, which starts as zeros.
class NoiseModel {
 public:
  NoiseModel(const Call& call, const Matrix& exact, const Numerics& numerics, const Leeway& leeway)
      : call_(call),
        y_(exact),
        numerics_(numerics),
        leeway_(leeway),
        u_(storage_roundoff(numerics)),

        t_(floor_of(numerics)),
        noise_(exact.rows, exact.cols) {}

  Matrix of(const Op& op) {
    std::visit([this](const auto& one) { predict(one); }, op);
    call_.compute.for_each(y_.rows, [&](size_t row) { add_floor(noise_[row], t_); });
    return std::move(noise_);
  }

 private:
  template <typename Formula>
  void for_each_element(const Formula& formula) {
    call_.compute.for_each(y_.rows, [&](size_t row) {
      for (size_t i = 0; i < y_.cols; ++i) noise_[row][i] = formula(row, i);
    });
  }

  template <typename PartOfAttention>
  void predict(const PartOfAttention& op) {
    predict_for(op, {call_, y_, numerics_, leeway_}, noise_);
  }

  // How far a value moves that is too small for f16's full precision, if the engine casts it.
  double underflow_of(double value) const {
    if (numerics_.precision != Precision::F16 || !(std::abs(value) < smallest_normal_f16)) return 0;
    return numerics_.flush_to_zero
               ? std::abs(value)
               : std::abs(round_to(Precision::F16, static_cast<float>(value)) - value);
  }

  void predict(const Embed& op) {
    for_each_element([&](size_t row, size_t i) {
      return combined(u_ * y_[row][i], op.scale * underflow_of(y_[row][i] / op.scale));
    });
  }

  void predict(const RmsNorm& op) {
    const std::vector<double> gain = op.gains();
    const size_t width = gain.size();
    call_.compute.for_each(y_.rows, [&](size_t row) {
      for (size_t start = 0; start < y_.cols; start += width) {
        const double lost = swamped_share(call_.input(0)[row].subspan(start, width));
        const double relative = combined(u_, 2 * e, e * std::sqrt(width) / 4, lost / 4);
        for (size_t i = 0; i < width; ++i) {
          const double y = y_[row][start + i];
          const double of_gain = gain[i] == 0 ? 0 : y * underflow_of(gain[i]) / gain[i];
          noise_[row][start + i] = combined(relative * y, t_ * gain[i], of_gain);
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
    const auto width = static_cast<double>(op.weight.cols);
    const double summing =
        e * (std::sqrt(width) + (numerics_.truncating_accumulator ? width / 16 : 0));
    const double parts = std::max(1.0, std::min(static_cast<double>(numerics_.split_k), width) / 2);
    const double relative = combined(product_roundoff(numerics_), summing) * std::sqrt(parts);
    const Matrix* ties = leeway_.ties_of(0);
    Matrix squares(y_.rows, op.weight.cols);
    call_.compute.for_each(y_.rows, [&](size_t row) {
      std::ranges::transform(call_.input(0)[row], squares[row].begin(), square);
      // A tie falls a whole step away or not at all, so half of it is noise enough.
      for (size_t i = 0; ties != nullptr && i < squares.cols; ++i)
        squares[row][i] += square((*ties)[row][i] / 2 / relative);
      for (size_t i = 0; numerics_.precision == Precision::F16 && i < squares.cols; ++i)
        squares[row][i] += square(underflow_of(call_.input(0)[row][i]) / relative);
    });
    call_.compute.project(squares, op.weight, Weights::Squared, noise_);
    if (numerics_.precision == Precision::F16)
      add_underflow_of_weights(op.weight, squares, relative);
    const std::vector<double> bias = op.biases();
    call_.compute.for_each(y_.rows, [&](size_t row) {
      from_squared_terms(noise_[row], bias.data(), y_[row].data(), relative, op.cap, u_);
    });
  }

  // Adds to a product's squared terms, which are later multiplied by the square of `relative`.
  void add_underflow_of_weights(const Weight& weight, const Matrix& squared_inputs,
                                double relative) {
    if (weight.type == WeightType::F16 && !numerics_.flush_to_zero) return;
    // Rounding moves a weight by little, so a bound will do. Flushing loses it, so those are
    // summed.
    std::vector<double> mean_squares(weight.rows, square(f16_underflow));
    call_.compute.for_each({0, numerics_.flush_to_zero ? weight.rows : 0}, [&](size_t output) {
      double sum = 0;
      for (const double value : dequantize_row(weight, output)) sum += square(underflow_of(value));
      mean_squares[output] = sum / static_cast<double>(weight.cols);
    });
    call_.compute.for_each(y_.rows, [&](size_t row) {
      const double inputs =
          std::reduce(squared_inputs[row].begin(), squared_inputs[row].end()) / square(relative);
      for (size_t i = 0; i < y_.cols; ++i) noise_[row][i] += inputs * mean_squares[i];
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

  void predict(const Add& /*op*/) {
    for_each_element([&](size_t row, size_t i) {
      return u_ * combined(call_.input(0)[row][i], call_.input(1)[row][i]);
    });
  }

  void predict(const GatedActivation& op) {
    for_each_element([&](size_t row, size_t i) {
      const double gate = call_.input(0)[row][i];
      const double up = call_.input(1)[row][i];
      // GELU computes 1 + erf or 1 + tanh, and SiLU may too. That cancels at negative inputs.
      const double cancelled = (op.kind == Activation::Silu ? 1 : 4) * e * gate * up;
      return combined(y_[row][i] * combined(u_, e * (2 + std::abs(gate))),
                      t_ * up * (1 + std::abs(gate)), cancelled,
                      numerics_.f16_activation_table ? up * table_error(op.kind, gate) : 0);
    });
  }

  // A look-up table takes the gate as an f16 and holds f16 results.
  static double table_error(Activation kind, double gate) {
    const double looked_up = activate(kind, round_to(Precision::F16, static_cast<float>(gate)));
    return combined(looked_up - activate(kind, gate), f16_roundoff * looked_up, f16_underflow);
  }

  const Call& call_;
  const Matrix& y_;
  const Numerics& numerics_;
  const Leeway& leeway_;
  double u_;  // of a stored value
  double t_;  // the floor: what underflow may lose
  Matrix noise_;
};

}  // namespace

double storage_roundoff(const Numerics& numerics) {
  // tf32 touches only products, and an f64 run is held to f32, in which traces are stored.
  return numerics.precision == Precision::Tf32 ? e : product_roundoff(numerics);
}

Matrix predict_noise(const Op& op, const Call& call, const Matrix& exact, const Numerics& numerics,
                     const Leeway& leeway) {
  return NoiseModel(call, exact, numerics, leeway).of(op);
}

}  // namespace lockstep
