#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

// Heat maps as text: one base64 digit for each cell. reports/html/levels.js reads them back.
namespace lockstep::reports {

inline constexpr std::string_view level_digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

// A map has a column for each row of a run, or for each of this many stretches of rows.
inline size_t bins_for(size_t rows) { return std::min<size_t>(rows, 512); }

// Level 0 is not judged, 16 is the limit, and four levels make a factor of ten.
inline char level_of_ratio(double ratio) {
  if (ratio < 0) return level_digits[0];
  return level_digits[static_cast<size_t>(
      std::clamp(16 + std::ceil(4 * std::log10(ratio)), 1.0, 63.0))];
}

// Level 62 is 1, on a scale of square roots, and 63 is not a probability.
inline char level_of_probability(double probability) {
  if (!(probability >= 0)) return level_digits[63];
  return level_digits[static_cast<size_t>(std::round(62 * std::sqrt(std::min(probability, 1.0))))];
}

}  // namespace lockstep::reports
