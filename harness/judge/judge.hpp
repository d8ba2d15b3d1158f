#pragma once

#include "harness/judge/options.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// Holds a trace to a graph. Every verdict on an engine's values comes from here, and depends on
// nothing but these three. The graph may be empty if the options give an expected trace. Throws if
// it can neither pass nor fail the trace.
reports::Verdict judge(const reference::Graph& graph, const Trace& trace,
                       const JudgeOptions& options);

}  // namespace lockstep
