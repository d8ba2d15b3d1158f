#pragma once

#include "harness/causes/tester.hpp"

namespace lockstep {

// The proofs that cannot be told from the best one, less those that only say the same in more
// general words. If all are of one fault, that is the cause, and the first is its simplest form.
std::vector<Proof> best_proofs(std::vector<Proof> proofs);

// Whether the fault may well come to a constant factor at this node.
bool excuses_a_factor(const Proof& proof, const reference::Node& node);
// Whether a constant factor, which several listed faults can mimic, explains the values as well.
bool may_be_a_factor(const Proof& proof, const reference::Node& node);

// With what the model says, and where in a span the fault is. The proofs are all of one fault.
reports::Cause describe(const std::vector<Proof>& proofs, const Tester& tester);

}  // namespace lockstep
