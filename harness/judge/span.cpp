#include "harness/judge/span.hpp"

#include <algorithm>
#include <cmath>

#include "harness/support/random.hpp"

namespace lockstep {
namespace {

constexpr size_t noisy_runs = 4;

}  // namespace

SpanValues continue_span(Replayed replayed, uint64_t seed) {
  SpanValues values = std::move(replayed.values);
  values.noisy.resize(noisy_runs, Matrix(values.run(0)));
  Random random({seed});
  for (Matrix& run : values.noisy) {
    for (size_t i = 0; i < run.values.size(); ++i) {
      run.values[i] += std::max(0.0, replayed.noise.values[i]) * random.uniform();
    }
  }
  return values;
}

void add_span_noise(Replayed& replayed, size_t width) {
  if (replayed.values.noisy.empty()) return;
  const std::vector<double>& exact = replayed.values.exact.values;
  std::vector<double> variance(width);
  for (size_t start = 0; start < exact.size(); start += width) {
    // Four runs say little about one value, so the head's mean is a floor for all of them.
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
