#pragma once

#include "harness/compare/compare.hpp"

namespace lockstep {

// How far ACTUAL has moved from EXPECTED, by layer and in the logits. It never decides a verdict:
// it tells how much a fault matters.
void measure_drift(const TracePair& traces, reports::Verdict& verdict);

// Adds rows of logits, which both matrices must have.
void add_logits(const Matrix& expected, const Matrix& actual, reports::LogitDrift& drift);

}  // namespace lockstep
