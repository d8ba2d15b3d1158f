#pragma once

#include "model/model.hpp"
#include "reference/families/weights.hpp"

namespace lockstep::reference {

// The graph of a built-in family, from `embed` to `logits`. The model must outlive it.
Graph build_graph(const FamilyWeights& weights);
inline Graph build_graph(const Model& model) { return build_graph(FamilyWeights(model.files())); }

}  // namespace lockstep::reference
