#include "harness/replay/span.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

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

}  // namespace

size_t noisy_runs_for(const Timeline& timeline) {
  // A head's error is usually a sum over many keys, so that each run tells much about its size.
  // Where a few tokens fill the input it is nearly one random number, and takes more runs.
  constexpr size_t usual_runs = 4;
  constexpr size_t runs_for_repeats = 16;
  constexpr size_t many = 8;  // repeats of one token, and one over their share of the input
  std::map<Token, size_t> counts;
  size_t most = 0;
  for (const RowInfo& row : timeline.rows()) most = std::max(most, ++counts[row.token]);
  return most >= many && most * many >= timeline.size() ? runs_for_repeats : usual_runs;
}

SpanValues continue_span(Replayed replayed, size_t noisy_runs, uint64_t seed) {
  SpanValues values = std::move(replayed.values);
  values.noisy.resize(noisy_runs, Matrix(values.run(0)));
  const Matrix& exact = values.exact;
  for (size_t row = exact.rows.begin; row < exact.rows.end; ++row) {
    for (size_t column = 0; column < exact.cols; ++column) {
      Random random({seed, column, leading_bits(exact[row][column])});
      const double noise = std::max(0.0, replayed.noise[row][column]);
      for (Matrix& run : values.noisy) run[row][column] += noise * random.uniform();
    }
  }
  return values;
}

void vary_rounding_errors(SpanValues& rounded, const Matrix& unrounded, uint64_t seed) {
  const Matrix& exact = rounded.exact;
  for (size_t row = exact.rows.begin; row < exact.rows.end; ++row) {
    for (size_t column = 0; column < exact.cols; ++column) {
      const double error = unrounded[row][column] - exact[row][column];
      if (!std::isfinite(error)) continue;
      const uint64_t signs = Random({seed, column, leading_bits(exact[row][column])}).bits();
      for (size_t run = 1; run < rounded.noisy.size(); ++run)
        rounded.noisy[run][row][column] -= (signs >> run % 64 & 1) != 0 ? 2 * error : 0;
    }
  }
}

Matrix spread_of(const SpanValues& values) {
  Matrix spread(values.exact.rows, values.exact.cols);
  for (size_t i = 0; i < spread.values.size(); ++i) {
    double squares = 0;
    for (const Matrix& run : values.noisy)
      squares += std::pow(run.values[i] - values.exact.values[i], 2);
    const double mean = squares / static_cast<double>(values.noisy.size());
    spread.values[i] = std::isfinite(mean) ? std::sqrt(mean) : 0;
  }
  return spread;
}

void take_out_shift(SpanValues& values, const Matrix& actual) {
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
  const std::vector<double>& exact = replayed.values.exact.values;
  std::vector<double> variance(width);
  for (size_t start = 0; start < exact.size(); start += width) {
    // A few runs say little about one value, so the head's mean is a floor for all of them.
    double pooled = 0;
    double judged = 0;
    for (size_t i = 0; i < width; ++i) {
      variance[i] = 0;
      for (const Matrix& run : replayed.values.noisy) {
        const double deviation = run.values[start + i] - exact[start + i];
        variance[i] += deviation * deviation / static_cast<double>(replayed.values.noisy.size());
      }
      pooled += variance[i];
      judged += variance[i] > 0 ? 1 : 0;
    }
    for (size_t i = 0; i < width; ++i) {
      double& noise = replayed.noise.values[start + i];
      if (noise != not_judged && variance[i] > 0)
        noise = std::sqrt(noise * noise + variance[i] + pooled / judged);
    }
  }
}

}  // namespace lockstep
