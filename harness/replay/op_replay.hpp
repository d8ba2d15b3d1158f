#pragma once

#include "harness/numerics/rounding.hpp"
#include "harness/replay/choices.hpp"
#include "harness/replay/rounded_rows.hpp"
#include "harness/replay/trial.hpp"

namespace lockstep {

// Recomputes one op from given inputs, as an engine of given numerics rounds them.
struct OpReplay {
  const reference::Node& node;
  const Timeline& timeline;
  std::vector<const Ensemble*> inputs;
  const Numerics& numerics;
  HeadLayout keys;
  reference::Compute compute;
  Alteration alteration = {};  // a supposed fault
  bool with_noise = true;
  size_t noisy_runs = usual_noisy_runs;
  const Timeline* other_stream = nullptr;  // of the keys and values
  bool inputs_are_recorded = false;        // none is computed across missing sites
  // For a choice: the roundoff of its scores, and whether noisy runs take other allowed choices.
  double score_roundoff = 0;
  bool choice_is_noise = true;
  bool rounds_every_run = false;  // if not, how far rounding moves the inputs is part of the spread
  // A product that is sure to pass may get estimates for its values and noise.
  bool may_screen = false;

  // Without its inputs.
  static OpReplay of_node(const reference::Graph& graph, size_t index, const Timeline& timeline,
                          const Numerics& numerics, QkOrder engines_order,
                          reference::Compute compute);

  const Timeline& timeline_of(size_t input) const {
    return other_stream != nullptr && input > 0 ? *other_stream : timeline;
  }

  // For a site in the trace: each row as rounded in the way that explains it best. The noise
  // includes that of any span, pooled over `width` values.
  Replayed nearest(const Matrix& actual, size_t width) const;

  // Of a choice's scores.
  Ranking ranking(size_t row) const;

  // For a site that the trace lacks.
  Ensemble unseen(RowRange rows, uint64_t seed) const;
};

}  // namespace lockstep
