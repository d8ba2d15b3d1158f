#pragma once

#include "harness/judge/options.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// Holds a trace to a graph. The verdict depends on nothing but these three, so a new kind of
// model or engine is a new source of graphs or of traces, and never a second judge. The graph may
// be empty if the options give an expected trace. Throws if it can neither pass nor fail the trace.
reports::Verdict judge(const reference::Graph& graph, const Trace& trace,
                       const JudgeOptions& options);

}  // namespace lockstep
