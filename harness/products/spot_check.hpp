#pragma once

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <stdexcept>

#include "reference/tensor/matrix.hpp"

namespace lockstep {

// Not an Error, which some callers take to mean that one input could not be judged. After this one
// no result can be trusted.
struct WrongProduct : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A product that a library has made: result(r, o) is the sum of input(r)[i] * weights(o)[i].
// Recomputes the last result, where a wrong tail shows, and a seeded sample of the others.
template <typename Input, typename Weights, typename Result>
void spot_check(std::string_view library, RowRange rows, RowRange outputs, const Input& input,
                const Weights& weights, const Result& result) {
  using Number = std::numeric_limits<decltype(result(0, 0))>;
  // Scalar code is some 60 times slower than a library, so this share costs about 2%.
  constexpr size_t results_per_sample = 4096;
  constexpr size_t least_samples = 3;
  constexpr size_t most_samples = 32;
  const size_t results = rows.size() * outputs.size();
  if (results == 0) return;
  const size_t samples = std::min(least_samples + results / results_per_sample, most_samples);

  size_t row = rows.end - 1;
  size_t output = outputs.end - 1;
  // Seeded by a result, so that products of one shape are not all checked in the same places.
  const auto seed = std::bit_cast<uint64_t>(double{result(row, output)});
  std::minstd_rand random(static_cast<uint32_t>(seed ^ seed >> 32));
  for (size_t sample = 0; sample < samples; ++sample) {
    const auto x = input(row);
    const auto w = weights(output);
    double sum = 0;
    double size = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      sum += double{x[i]} * w[i];
      size += std::abs(double{x[i]} * w[i]);
    }
    // The most by which two orders of summing can differ. Past the type's range they may in any
    // way.
    const double limit =
        static_cast<double>(x.size() + 1) * (Number::epsilon() * size + Number::min());
    if (size < Number::max() && !(std::abs(result(row, output) - sum) <= limit)) {
      throw WrongProduct(fmt::format(
          "{} multiplied wrongly: it gave {} where scalar code gives {}, in a sum of {} terms; "
          "--products scalar does without it",
          library, result(row, output), sum, x.size()));
    }
    row = rows.begin + random() % rows.size();
    output = outputs.begin + random() % outputs.size();
  }
}

}  // namespace lockstep
