#pragma once

#include "harness/replay/plan.hpp"

namespace lockstep {

// The grid of an engine that quantises its weights as it loads them.
struct WeightGrid {
  reference::Scheme scheme;  // with an unknown rule, if no convention gives the engine's values
  // Then, the median sensitivity of some products as it is, and as it would be with a known grid.
  std::optional<std::pair<double, double>> sensitivities = {};
};

// Tries each convention of the stated scheme on the first rows of the first layer and, as that one
// may have a fault, of the last.
WeightGrid find_weight_grid(const AlignedTrace& trace, const reference::Graph& graph,
                            ReplayOptions options);

}  // namespace lockstep
