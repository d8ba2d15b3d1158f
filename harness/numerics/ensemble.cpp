#include "harness/numerics/ensemble.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/dense_math.hpp"
#include "base/random.hpp"

namespace lockstep {
namespace {

// Equal values round alike, so their errors do not average out where attention sums many of them,
// as over a repeated token. Values of a column that agree in their leading bits therefore share a
// draw.
uint64_t leading_bits(double value) {
  constexpr int dropped = 52 - 10;  // of the significand
  return (std::bit_cast<uint64_t>(value) + (uint64_t{1} << (dropped - 1))) >> dropped;
}

LOCKSTEP_FOR_EACH_CPU void seed_draws(std::span<const double> values, uint64_t seed,
                                      Random* draws) {
  for (size_t i = 0; i < values.size(); ++i) draws[i] = Random({seed, i, leading_bits(values[i])});
}

LOCKSTEP_FOR_EACH_CPU void add_draws(std::span<const double> noise, Random* draws, double* values) {
  for (size_t i = 0; i < noise.size(); ++i)
    values[i] += std::max(0.0, noise[i]) * draws[i].uniform();
}

}  // namespace

size_t noisy_runs_for(const Timeline& tokens) {
  // A head's error is usually a sum over many keys, so that each run tells much about its size.
  // Where a few tokens fill the input it is nearly one random number, and takes more runs.
  constexpr size_t runs_for_repeats = 16;
  constexpr size_t many = 8;  // repeats of one token, and one over their share of the input
  std::map<Token, size_t> counts;
  size_t most = 0;
  for (const RowInfo& row : tokens.rows()) most = std::max(most, ++counts[row.token]);
  return most >= many && most * many >= tokens.size() ? runs_for_repeats : usual_noisy_runs;
}

void Ensemble::append(const Ensemble& later_rows) {
  // Rows that round in one known way may have no noisy runs, where other rows have.
  const size_t runs = std::max(noisy.size(), later_rows.noisy.size());
  while (noisy.size() < runs) noisy.push_back(Matrix(run(0)));
  for (size_t index = 0; index < runs; ++index) noisy[index].append(later_rows.run(index));
  exact.append(later_rows.exact);
}

Matrix Ensemble::variance() const {
  Matrix squares(exact.rows, exact.cols);
  for (const Matrix& one : noisy) {
    for (size_t i = 0; i < squares.values.size(); ++i) {
      const double deviation = one.values[i] - exact.values[i];
      squares.values[i] += deviation * deviation / static_cast<double>(noisy.size());
    }
  }
  return squares;
}

Matrix Ensemble::pooled_variance(size_t width) const {
  Matrix pooled = variance();
  for (size_t start = 0; start < pooled.values.size(); start += width) {
    const auto head = std::span(pooled.values).subspan(start, width);
    const auto varies = [](double value) { return value > 0; };
    const double mean = std::reduce(head.begin(), head.end()) /
                        static_cast<double>(std::ranges::count_if(head, varies));
    for (double& value : head) value = varies(value) ? value + mean : 0;
  }
  return pooled;
}

Matrix Ensemble::spread() const {
  Matrix roots = variance();
  for (double& value : roots.values) value = std::isfinite(value) ? std::sqrt(value) : 0;
  return roots;
}

void Replayed::append(Replayed later_rows) {
  if (values.exact.values.empty()) {
    *this = std::move(later_rows);
    return;
  }
  values.append(later_rows.values);
  noise.append(later_rows.noise);
}

Ensemble add_own_noise(Replayed replayed, size_t noisy_runs, uint64_t seed,
                       const reference::Compute& compute) {
  Ensemble values = std::move(replayed.values);
  if (values.noisy.size() != noisy_runs) values.noisy.resize(noisy_runs, Matrix(values.run(0)));
  const Matrix& exact = values.exact;
  compute.for_each(exact.rows, [&](size_t row) {
    std::vector<Random> draws(exact.cols, Random({}));
    seed_draws(exact[row], seed, draws.data());
    for (Matrix& run : values.noisy) add_draws(replayed.noise[row], draws.data(), run[row].data());
  });
  return values;
}

void vary_rounding_errors(Ensemble& rounded, const Matrix& unrounded, uint64_t seed,
                          const reference::Compute& compute) {
  const Matrix& exact = rounded.exact;
  compute.for_each(exact.rows, [&](size_t row) {
    for (size_t column = 0; column < exact.cols; ++column) {
      const double error = unrounded[row][column] - exact[row][column];
      if (!std::isfinite(error)) continue;
      const uint64_t signs = Random({seed, column, leading_bits(exact[row][column])}).bits();
      for (size_t run = 1; run < rounded.noisy.size(); ++run)
        rounded.noisy[run][row][column] -= static_cast<double>(signs >> run % 64 & 1) * 2 * error;
    }
  });
}

void take_out_shift(Ensemble& values, const Matrix& actual) {
  constexpr double most_shift = noise_limit * noise_limit;  // times the spread of the runs
  const auto count = static_cast<double>(values.exact.cols);
  for (size_t row = values.exact.rows.begin; row < values.exact.rows.end && !values.noisy.empty();
       ++row) {
    const auto exact = values.exact[row];
    const auto mean_of = [&](std::span<const double> other, int power) {
      double sum = 0;
      for (size_t i = 0; i < exact.size(); ++i)
        sum += power == 1 ? other[i] - exact[i] : std::pow(other[i] - exact[i], 2);
      return sum / count;
    };
    double variance = 0;
    for (const Matrix& run : values.noisy)
      variance += mean_of(run[row], 2) / static_cast<double>(values.noisy.size());
    const double own = mean_of(actual[row], 1);
    if (!std::isfinite(own + variance)) continue;
    const double shift =
        std::copysign(std::min(std::abs(own), most_shift * std::sqrt(variance)), own);
    for (Matrix& run : values.noisy) {
      const double moved = shift - mean_of(run[row], 1);
      for (double& value : run[row]) value += moved;
    }
    for (double& value : exact) value += shift;
  }
}

void add_span_noise(Replayed& replayed, size_t width) {
  if (replayed.values.noisy.empty()) return;
  const Matrix of_span = replayed.values.pooled_variance(width);
  for (size_t i = 0; i < of_span.values.size(); ++i) {
    if (double& noise = replayed.noise.values[i]; noise != not_judged && of_span.values[i] != 0)
      noise = std::sqrt(noise * noise + of_span.values[i]);
  }
}

}  // namespace lockstep
