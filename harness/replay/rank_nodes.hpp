#pragma once

#include "harness/findings/tally.hpp"
#include "harness/replay/plan.hpp"

namespace lockstep {

// The graph with a node for each partial sum and each differing copy that a joined trace holds.
reference::Graph with_nodes_of_ranks(reference::Graph graph, const Trace& trace);

// Gives each finding its rank, and the model's site in place of that rank's.
void name_ranks(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements);

}  // namespace lockstep
