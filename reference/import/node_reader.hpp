#pragma once

#include "base/json_file.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep::reference {

// What the nodes of a graph file refer to by number.
struct NodeSources {
  std::vector<std::shared_ptr<const AssembledWeight>> weights;
  std::vector<std::shared_ptr<const Program>> programs;
  size_t layers = 0;

  WeightView view_in(const Json& entry) const;
};

// The node that follows `earlier`. Throws unless its op fits the widths of its inputs and result.
Node read_node(const Json& entry, const NodeSources& sources, const Graph& earlier);

}  // namespace lockstep::reference
