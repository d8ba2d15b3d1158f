#pragma once

#include "harness/compare/compare.hpp"

namespace lockstep {

// How far ACTUAL has moved from EXPECTED, by layer and in the logits. It never decides a verdict:
// it tells how much a fault matters.
void measure_drift(const TracePair& traces, reports::Verdict& verdict);

}  // namespace lockstep
