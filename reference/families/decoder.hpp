#pragma once

#include "engine/model/model.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep::reference {

// The graph of a built-in family, from `embed` to `logits`. The model must outlive it.
Graph build_graph(const Model& model);

}  // namespace lockstep::reference
