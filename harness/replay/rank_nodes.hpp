#pragma once

#include "harness/findings/tally.hpp"
#include "harness/replay/plan.hpp"
#include "harness/trace/ranks.hpp"

namespace lockstep {

// The graph with a node for each partial sum and each differing copy that a joined trace holds.
reference::Graph with_nodes_of_ranks(reference::Graph graph, const Trace& trace);

// The columns of a node that each rank gave, without padding. Empty if the trace has no ranks.
std::vector<Shares::Share> shares_of(const ReplayPlan& plan, size_t index);

// Gives each finding its rank, and the model's site in place of that rank's. A wrong site's detail
// gets the results of the other ranks' copies and parts.
void name_ranks(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements);

}  // namespace lockstep
