#pragma once

#include "harness/findings/tally.hpp"
#include "harness/replay/plan.hpp"

namespace lockstep {

// Recomputes each site from the trace's own inputs, so that only a faulty op stands out. Gives a
// judgement of every chosen node, in graph order, and names no cause.
std::vector<SiteJudgement> replay(const ReplayPlan& plan);

}  // namespace lockstep
