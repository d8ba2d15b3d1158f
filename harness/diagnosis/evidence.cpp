#include "harness/diagnosis/evidence.hpp"

#include <cmath>

#include "harness/findings/tally.hpp"

namespace lockstep {
namespace {

// The error's share along a predicted shift is 1 under the fault and 0 without it, give or take one
// over the shift's length in noises. Proof asks for a length of 10, and a share near 1.
struct Threshold {
  double least_shift_squared;
  double share_within;
};
constexpr Threshold to_promise{10, 0.4};
constexpr Threshold to_prove{100, 0.2};

bool follows_shift(const Evidence& evidence, Threshold threshold) {
  return evidence.shift_squared > threshold.least_shift_squared &&
         std::abs(evidence.error_along_shift / evidence.shift_squared - 1) < threshold.share_within;
}

}  // namespace

double common_unit(const Scene& scene, size_t index) {
  const double noise = scene.clean().noise.values[index];
  const double actual = scene.actual().values[index];
  if (noise == not_judged || !std::isfinite(noise + scene.clean().values.exact.values[index]))
    return not_judged;
  return noise + (std::isfinite(actual) ? scene.roundoff() * std::abs(actual) : 0);
}

void Evidence::add(const Scene& scene, const Matrix& predicted, const Matrix* noise) {
  const Matrix& actual = scene.actual();
  const Replayed& clean = scene.clean();
  for (size_t start = 0; start < actual.values.size(); start += actual.cols, ++rows) {
    const double before = remainder_squared;
    const size_t counted = values;
    for (size_t i = start; i < start + actual.cols; ++i) {
      const double common = common_unit(scene, i);
      const double unit = noise != nullptr ? noise->values[i] : common;
      if (common == not_judged || unit == not_judged) continue;
      const double exact = clean.values.exact.values[i];
      const double error = actual.values[i] - exact;
      const double shift = predicted.values[i] - exact;
      ++values;
      worst_error =
          std::max(worst_error, error_ratio(exact, actual.values[i], clean.noise.values[i]));
      if (!std::isfinite(error) || !std::isfinite(shift)) {
        contradicted = contradicted || std::isfinite(error) || std::isfinite(shift);
        ++foretold;
        continue;
      }
      const double remainder = error_ratio(predicted.values[i], actual.values[i], unit);
      shift_squared += std::pow(shift / unit, 2);
      error_along_shift += error / unit * shift / unit;
      remainder_squared += remainder * remainder;
      worst_remainder = std::max(worst_remainder, remainder);
      misfit += std::pow((error - shift) / common, 2);
      const long double scaled_error = error / common;
      const long double signal = exact / common;
      error_squared += scaled_error * scaled_error;
      error_along_signal += scaled_error * signal;
      signal_squared += signal * signal;
    }
    if (values == counted) continue;
    largest_row_rms = std::max(largest_row_rms, std::sqrt((remainder_squared - before) /
                                                          static_cast<double>(values - counted)));
  }
}

bool Evidence::is_promising() const {
  // The fault must remove three quarters of the squared error, or leave at most twice the noise.
  if (contradicted || misfit > std::max<long double>(error_squared / 4, 4 * values)) return false;
  return foretold > 0 || follows_shift(*this, to_promise);
}

bool Evidence::proves(const Guess& guess) const {
  const bool leaves_noise =
      !contradicted && worst_remainder <= noise_limit &&
      remainder_squared <= row_rms_limit * row_rms_limit * static_cast<double>(values);
  return leaves_noise && (guess.only_noisier || foretold > 0 || follows_shift(*this, to_prove));
}

double Evidence::misfit_of_factor() const {
  const long double excess = error_along_signal / signal_squared;
  // Neither NaN nor zeros are what anyone means by a factor.
  if (foretold > 0 || !(std::abs(1 + excess) > 1e-6)) return INFINITY;
  return static_cast<double>(error_squared - excess * error_along_signal);
}

}  // namespace lockstep
