#pragma once

#include "harness/numerics/rounding.hpp"
#include "harness/replay/choices.hpp"
#include "harness/replay/rounded_rows.hpp"
#include "harness/replay/trial.hpp"
#include "harness/trace/aligned.hpp"

namespace lockstep {

// Recomputes one op from given inputs, as an engine of given numerics rounds them.
struct OpReplay {
  const reference::Node& node;
  const Timeline& timeline;
  std::vector<const SpanValues*> inputs;
  const Numerics& numerics;
  HeadLayout keys;
  reference::Compute compute;
  Alteration alteration = {};  // a supposed fault
  bool with_noise = true;
  size_t noisy_runs = noisy_runs_for(timeline);
  bool inputs_are_recorded = false;  // none is computed across missing sites
  // For a choice: the roundoff of its scores, and whether noisy runs take other allowed choices.
  double score_roundoff = 0;
  bool choice_is_noise = false;
  bool rounds_every_run = false;  // if not, how far rounding moves the inputs is part of the spread
  bool may_screen =
      false;  // a product that is sure to pass may get estimates for its values and noise

  // For a site in the trace: each row as rounded in the way that explains it best. The noise
  // includes that of any span, pooled over `width` values.
  Replayed nearest(const Matrix& actual, size_t width) const;

  // As rounded in the coarsest way.
  Replayed coarsest(RowRange rows) const;

  // Of a choice's scores.
  Ranking ranking(size_t row) const;

  // For a site that the trace lacks.
  SpanValues unseen(RowRange rows, uint64_t seed) const;
};

// How an attention's heads of Q and K lie in the engine's memory.
HeadLayout key_layout(const reference::Node& node, const AlignedTrace& trace);

}  // namespace lockstep
