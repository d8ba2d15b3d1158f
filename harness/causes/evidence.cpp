#include "harness/causes/evidence.hpp"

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

constexpr double least_share_of_unit = 1e-3;

bool follows_shift(const Evidence& evidence, Threshold threshold) {
  return evidence.shift_squared > threshold.least_shift_squared &&
         std::abs(evidence.error_along_shift / evidence.shift_squared - 1) < threshold.share_within;
}

}  // namespace

void FactorFit::add(double signal, double error) {
  const double before = signal_squared;
  signal_squared += signal * signal;
  const double left = error - excess * signal;
  if (signal_squared == 0) {
    misfit += left * left;
    return;
  }
  excess += signal * left / signal_squared;
  misfit += left * left * (before / signal_squared);
}

void Evidence::add(const TestRows& tested, const Cells& cells, const Matrix& predicted,
                   const Matrix* noise) {
  const Matrix& actual = tested.actual();
  const Replayed& faultless = tested.faultless();
  for (size_t row = actual.rows.begin; row < actual.rows.end; ++row) {
    const double before = remainder_squared;
    const size_t counted = values;
    for (size_t column = 0; column < actual.cols; ++column) {
      const size_t i = (row - actual.rows.begin) * actual.cols + column;
      const double common = tested.common_units().values[i];
      const double unit = noise != nullptr ? noise->values[i] : common;
      if (common == not_judged || unit == not_judged) continue;
      const double exact = faultless.values.exact.values[i];
      const double error = actual.values[i] - exact;
      if (!cells.has_row(row) || !cells.has_column(tested.first_column() + column)) {
        misfit_elsewhere += std::pow(in_units(error, common), 2);
        continue;
      }
      const double shift = predicted.values[i] - exact;
      ++values;
      worst_error =
          std::max(worst_error, error_ratio(exact, actual.values[i], faultless.noise.values[i]));
      if (!std::isfinite(error) || !std::isfinite(shift)) {
        contradicted = contradicted || std::isfinite(error) || std::isfinite(shift);
        ++foretold;
        continue;
      }
      const double remainder = error_ratio(predicted.values[i], actual.values[i], unit);
      // A fault that gives exactly 0 has no noise of its own.
      const double scaled_shift = in_units(shift, std::max(unit, least_share_of_unit * common));
      shift_squared += scaled_shift * scaled_shift;
      error_along_shift +=
          in_units(error, std::max(unit, least_share_of_unit * common)) * scaled_shift;
      remainder_squared += remainder * remainder;
      worst_remainder = std::max(worst_remainder, remainder);
      misfit += std::pow(in_units(error - shift, common), 2);
      error_squared += std::pow(in_units(error, common), 2);
      factor.add(in_units(exact, common), in_units(error, common));
    }
    if (values == counted) continue;
    ++rows;
    largest_row_rms = std::max(largest_row_rms, std::sqrt((remainder_squared - before) /
                                                          static_cast<double>(values - counted)));
  }
}

bool Evidence::is_promising() const {
  // The fault must remove three quarters of the squared error, or leave at most twice the noise.
  if (contradicted || misfit > std::max(error_squared / 4, 4 * static_cast<double>(values)))
    return false;
  return foretold > 0 || follows_shift(*this, to_promise);
}

bool Evidence::leaves_noise() const {
  return !contradicted && worst_remainder <= (is_sharp() ? sharp_noise_limit : noise_limit) &&
         remainder_squared <= row_rms_limit * row_rms_limit * static_cast<double>(values);
}

bool Evidence::proves(const Hypothesis& hypothesis) const {
  return leaves_noise() && (hypothesis.only_adds_noise || foretold > 0 || follows_a_plain_shift());
}

bool Evidence::follows_a_plain_shift() const { return follows_shift(*this, to_prove); }

// By chance, the error follows a shift of length L to a share of s with odds below e^(-s²L²/2).
bool Evidence::confirms(size_t tried) const {
  constexpr double odds_against = 1000;
  const double least_share = 1 - to_prove.share_within;
  const double least =
      2 * std::log(odds_against * static_cast<double>(tried)) / (least_share * least_share);
  return !contradicted && (foretold > 0 || follows_shift(*this, {least, to_prove.share_within}));
}

bool Evidence::is_sharp() const {
  constexpr double most_left = 0.02;  // of the squared error
  return foretold > 0 || misfit <= most_left * error_squared;
}

double Evidence::misfit_of_factor() const {
  // Neither NaN nor zeros are what anyone means by a factor.
  if (foretold > 0 || factor.signal_squared == 0 || !(std::abs(1 + factor.excess) > 1e-6))
    return INFINITY;
  return factor.misfit;
}

}  // namespace lockstep
