#pragma once

#include "harness/trace/site_map.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// Finds by their values which of a trace's loose tensors hold the graph's sites. It judges nothing,
// and fits no order of columns. docs/pairing.md gives the method.
SiteMap match_by_value(const Trace& trace, const reference::Graph& graph, QkOrder stored,
                       QkOrder wanted, const reference::Compute& compute);

}  // namespace lockstep
