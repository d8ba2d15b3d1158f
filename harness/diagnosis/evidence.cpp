#include "harness/diagnosis/evidence.hpp"

#include <cmath>

#include "harness/judge/tally.hpp"

namespace lockstep {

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
    loudest_row = std::max(loudest_row, std::sqrt((remainder_squared - before) /
                                                  static_cast<double>(values - counted)));
  }
}

bool Evidence::is_promising() const {
  if (contradicted || misfit > std::max<long double>(error_squared / 4, 4 * values)) return false;
  return foretold > 0 ||
         (shift_squared > 10 && std::abs(error_along_shift / shift_squared - 1) < 0.4);
}

bool Evidence::proves(const Guess& guess) const {
  const bool leaves_noise = !contradicted && worst_remainder <= noise_limit &&
                            remainder_squared <= loud_row * loud_row * static_cast<double>(values);
  return leaves_noise &&
         (guess.only_noisier || foretold > 0 ||
          (shift_squared > 100 && std::abs(error_along_shift / shift_squared - 1) < 0.2));
}

double Evidence::misfit_of_factor() const {
  const long double excess = error_along_signal / signal_squared;
  // Neither NaN nor zeros are what anyone means by a factor.
  if (foretold > 0 || !(std::abs(1 + excess) > 1e-6)) return INFINITY;
  return static_cast<double>(error_squared - excess * error_along_signal);
}

}  // namespace lockstep
