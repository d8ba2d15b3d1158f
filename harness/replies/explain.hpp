#pragma once

#include "harness/replies/hypotheses.hpp"
#include "harness/replies/scorecard.hpp"

namespace lockstep::replies {

// What is known of replies that have failed.
struct Failure {
  const Standard& standard;
  const Suppositions& suppositions;
  std::span<const Witness> witnesses;
  std::optional<int> layer;  // in which a bisection has found the fault
  std::string sign_of_other_weights;
};

// Gives the finding its cause, or else the faults that explain a part of it.
void explain(const Failure& failure, reports::Finding& finding);

// For errors that no hypothesis predicts: the precision or weights that would make them, if they
// look like it.
void explain_as_noise(const Failure& failure, const Residuals& residuals,
                      reports::Finding& finding);

}  // namespace lockstep::replies
