#pragma once

#include "harness/numerics/noise.hpp"

// Judging across sites that a trace lacks. The missing ops are computed exactly, and a few more
// times with their rounding noise added; the spread of those runs is the noise of the whole span.
namespace lockstep {

// A site's exact values and, unless they come from the trace, the noisy runs.
struct SpanValues {
  Matrix exact;
  std::vector<Matrix> noisy;

  const Matrix& run(size_t index) const {
    return noisy.empty() ? exact : noisy[index % noisy.size()];
  }
};

struct Replayed {
  SpanValues values;  // noisy only if an input is
  Matrix noise;       // of this op alone
};

// For a site that the trace lacks: its values, with its own noise added to each noisy run.
SpanValues continue_span(Replayed replayed, size_t noisy_runs, uint64_t seed);
size_t noisy_runs_for(const Timeline& timeline);

// Noisy runs start from unrounded values, so each is off from the rounded ones by the same error.
// A sum of such errors is then one sample, which may be near 0 by chance. This gives each value's
// error a random sign in every run but the first.
void vary_rounding_errors(SpanValues& rounded, const Matrix& unrounded, uint64_t seed);

// For each value, the RMS of how far the noisy runs are from it.
Matrix spread_of(const SpanValues& values);

// Logits mean the same whatever is added to a whole row.
inline bool may_shift(const reference::Node& node) { return node.site.name == sites::logits; }
// That shift is most of their error across a span, and as one random number it is known too badly
// from a few runs. This gives the exact values the engine's shift, within a wide limit, and takes
// it out of the noise.
void take_out_shift(SpanValues& values, const Matrix& actual);

// For a site that ends a span: its own noise with that of the span, pooled over `width` values.
void add_span_noise(Replayed& replayed, size_t width);

}  // namespace lockstep
