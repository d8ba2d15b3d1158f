#pragma once

#include "harness/numerics/noise.hpp"

// Where no formula gives the noise, it is measured: the ops are computed exactly, and a few more
// times with their rounding noise added. This serves spans of missing sites, scans, cached tokens
// that were not recorded, and a golden's limits.
namespace lockstep {

inline constexpr size_t usual_noisy_runs = 4;
size_t noisy_runs_for(const Timeline& tokens);

// Some rows of a node: the exact values and, unless they come from the trace, the noisy runs.
struct Ensemble {
  Matrix exact;
  std::vector<Matrix> noisy;

  const Matrix& run(size_t index) const {
    return noisy.empty() ? exact : noisy[index % noisy.size()];
  }
  void append(const Ensemble& later_rows);

  // For each value, the mean square of how far the noisy runs are from it.
  Matrix variance() const;
  // A few runs say little about one value, so this adds the mean over each `width` values.
  Matrix pooled_variance(size_t width) const;
  // The root of the variance, or 0 where that is not finite.
  Matrix spread() const;
};

struct Replayed {
  Ensemble values;  // noisy only if an input is
  Matrix noise;     // of this op alone

  void append(Replayed later_rows);
};

// For a site that the trace lacks: its values, with its own noise added to each noisy run.
Ensemble add_own_noise(Replayed replayed, size_t noisy_runs, uint64_t seed,
                       const reference::Compute& compute = {});

// Noisy runs start from unrounded values, so each is off from the rounded ones by the same error.
// A sum of such errors is then one sample, which may be near 0 by chance. This gives each value's
// error a random sign in every run but the first.
void vary_rounding_errors(Ensemble& rounded, const Matrix& unrounded, uint64_t seed,
                          const reference::Compute& compute);

// Logits mean the same whatever is added to a whole row.
inline bool may_shift(const reference::Node& node) {
  return node.site.name == sites::logits && !node.type.whole;
}
// That shift is most of their error across a span, and as one random number it is known too badly
// from a few runs. This gives the exact values the engine's shift, within a wide limit, and takes
// it out of the noise.
void take_out_shift(Ensemble& values, const Matrix& actual);

// For a site that ends a span: its own noise with that of the span, pooled over `width` values.
void add_span_noise(Replayed& replayed, size_t width);

}  // namespace lockstep
