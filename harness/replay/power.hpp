#pragma once

#include "harness/findings/ledger.hpp"
#include "harness/replay/pooling.hpp"

// Limits that come from noise may be so wide that nothing could fail. So a replay tries itself: it
// scales the output of each attention and FFN, and finds the least error that its limits would
// catch.
namespace lockstep {

// The nodes whose values are added to the residual stream, in any graph.
std::vector<size_t> sublayer_outputs(const reference::Graph& graph);

// For the last few rows that are judged.
Responses sublayer_errors(const ReplayPlan& plan, const Recomputer& recomputer, RowRange nodes,
                          std::span<const size_t> sublayers);

// Gives a site that passes a sight of each sublayer that it is the first to show.
void measure_power(const ReplayPlan& plan, size_t index, bool is_a_sublayer,
                   const Responses& sublayers, const SiteErrors& errors, SiteJudgement& judgement);

// Sets the verdict's `sees`. A sublayer that could be dropped unseen is taken on trust, and a span
// that has only such sublayers is a gap.
void enter_power(const std::vector<SiteJudgement>& sites, Ledger& ledger,
                 reports::Verdict& verdict);

}  // namespace lockstep
