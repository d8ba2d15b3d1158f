#include "harness/findings/cell.hpp"

#include "base/dense_math.hpp"
#include "harness/numerics/noise.hpp"
#include "reports/verdict.hpp"

namespace lockstep {
namespace {

// In units of the limit.
struct Sums {
  double squares = 0;
  double error_along_signal = 0;
  double signal_power = 0;
  double signal_size = 0;
  double strongest_signal = 0;
  double judged = 0;
  double nonzero = 0;
  // The leading bits of the largest error, then its column counted down, so that one integer
  // maximum finds both. NaN is the largest of all.
  int64_t worst = 0;
};

constexpr int64_t column_mask = (int64_t{1} << 30) - 1;

LOCKSTEP_FOR_EACH_CPU Sums sum_up(const double* expected, const double* actual,
                                  const double* limits, double factor, int64_t count) {
  double squares = 0;
  double along = 0;
  double power = 0;
  double size = 0;
  double strongest = 0;
  double judged = 0;
  double nonzero = 0;
  int64_t worst = 0;
#pragma omp simd reduction(+ : squares, along, power, size, judged, nonzero) reduction(max : strongest, worst)
  for (int64_t i = 0; i < count; ++i) {
    const bool counts = limits[i] != not_judged;
    const double per_limit = 1 / (factor * limits[i]);
    const double difference = actual[i] - expected[i];
    const double value = counts ? expected[i] : 0;
    const double error = (counts ? difference : 0) != 0 ? difference * per_limit : 0;
    const double signal = value != 0 ? value * per_limit : 0;
    squares += error * error;
    along += error * signal;
    power += signal * signal;
    size += std::abs(signal);
    judged += counts ? 1.0 : 0.0;
    nonzero += value != 0 ? 1.0 : 0.0;
    strongest = std::abs(signal) > strongest ? std::abs(signal) : strongest;
    const int64_t key =
        (std::bit_cast<int64_t>(error) & INT64_MAX & ~column_mask) | (column_mask - i);
    worst = key > worst ? key : worst;
  }
  return {squares, along, power, size, strongest, judged, nonzero, worst};
}

}  // namespace

double error_ratio(double expected, double actual, double limit) {
  if (!std::isfinite(expected) || !std::isfinite(actual)) return reports::infinite_ratio;
  if (actual == expected) return 0;
  const double ratio = std::abs(actual - expected) / limit;
  return ratio < reports::infinite_ratio ? ratio : reports::infinite_ratio;  // NaN too
}

Cell compare_elements(std::span<const double> expected, std::span<const double> actual,
                      std::span<const double> limits, double factor) {
  const Sums sums =
      sum_up(expected.data(), actual.data(), limits.data(), factor, std::ssize(expected));
  Cell cell{.blind = sums.nonzero > 0 && !(sums.strongest_signal > 1),
            .sensitivity = 1 / sums.strongest_signal,
            .squares = sums.squares,
            .values = static_cast<size_t>(sums.judged),
            .gain = {factor * factor * sums.error_along_signal, factor * factor * sums.signal_power,
                     factor * sums.signal_size}};
  const auto consider = [&](size_t i) {
    if (limits[i] == not_judged) return 0.0;
    const double ratio = error_ratio(expected[i], actual[i], factor * limits[i]);
    if (ratio <= cell.ratio) return ratio;
    cell.ratio = ratio;
    cell.column = i;
    cell.expected = expected[i];
    cell.actual = actual[i];
    cell.limit = factor * limits[i];
    return ratio;
  };
  // The quick pass only ever clears a cell that is well within its limits.
  if (std::bit_cast<double>(sums.worst) < 0.999) {
    if (!expected.empty()) consider(static_cast<size_t>(column_mask - (sums.worst & column_mask)));
    return cell;
  }
  cell.squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double ratio = consider(i);
    cell.squares += ratio * ratio;
  }
  return cell;
}

}  // namespace lockstep
