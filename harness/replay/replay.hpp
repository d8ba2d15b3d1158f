#pragma once

#include "harness/findings/tally.hpp"
#include "harness/replay/plan.hpp"

namespace lockstep {

// What one process judges of a plan. Each site is judged just as it is in the whole.
struct Portion {
  RowRange nodes = {0, SIZE_MAX};
  std::optional<RowSet> rows = {};  // of the main stream
};

// Recomputes each site from the trace's own inputs, so that only a faulty op stands out. Gives a
// judgement of every chosen node, in graph order, and names no cause.
std::vector<SiteJudgement> replay(const ReplayPlan& plan, const Portion& portion = {});

}  // namespace lockstep
