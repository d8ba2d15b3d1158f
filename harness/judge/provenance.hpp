#pragma once

#include "harness/findings/ledger.hpp"
#include "harness/replay/replay.hpp"

// Where the graph and the tensors came from, and what a pass must therefore take on trust.
namespace lockstep {

// Sets the verdict's claim, which is `model` only if the graph is independent of the engine.
void enter_origin_of_graph(reports::Verdict& verdict, Ledger& ledger, const Trace& trace,
                           const reference::GraphOrigin& origin, bool has_diverged);

// How the tensors were observed and paired. This gives findings the engine's own names.
void enter_origin_of_tensors(reports::Verdict& verdict, Ledger& ledger, const Trace& trace,
                             const SiteFilter& filter, std::vector<SiteJudgement>& sites);

// The engine and the graph, in whatever versions.
bool are_both_of_transformers(const Trace& trace, const reference::GraphOrigin& origin);

}  // namespace lockstep
