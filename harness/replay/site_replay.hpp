#pragma once

#include "harness/findings/tally.hpp"
#include "harness/replay/recomputer.hpp"

namespace lockstep {

// Judges some rows of one node. The plan may repeat rows of `run`, and the judgement speaks of
// those that they repeat.
SiteJudgement judge_node(const ReplayPlan& plan, size_t index, const RowSet& rows,
                         const Recomputer& recomputer, const Timeline& run);

}  // namespace lockstep
