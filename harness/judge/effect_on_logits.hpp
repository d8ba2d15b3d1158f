#pragma once

#include "harness/replay/plan.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// How far the trace's logits are from those of the reference, which runs once from the tokens.
// There is none if the trace has no logits near enough to its start, or the reference lacks an op.
std::optional<reports::LogitDrift> effect_on_logits(const ReplayPlan& judged);

}  // namespace lockstep
