#pragma once

#include "harness/trace/site_map.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// Finds by their values which of a trace's loose tensors hold the graph's sites. It judges nothing,
// and fits no order of columns. It looks at the first 8 tokens, and pairs a site with a
// tensor if each is the other's nearest, within 45 degrees. An error in scale counts only a tenth.
SiteMap match_by_value(const Trace& trace, const reference::Graph& graph, QkOrder stored,
                       QkOrder wanted, const reference::Compute& compute);

}  // namespace lockstep
