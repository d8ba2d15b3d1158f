#pragma once

#include "harness/numerics/ensemble.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/trace/aligned.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// Stands in for the rows that an engine took from a cache which is older than its recording. The
// reference computes them from their ids, and noisy runs say how far the engine's may have drifted.
class Past {
 public:
  Past() = default;
  // Keeps the values of the nodes that are marked.
  Past(const AlignedTrace& trace, const reference::Graph& graph, const std::vector<bool>& wanted,
       const Numerics& numerics, const reference::Compute& compute);

  // Each leaves the recorded rows as they are, and all rows of a node that was not kept.
  void fill(size_t node, Matrix& values) const;
  Ensemble with_noisy_runs(size_t node, Matrix filled) const;

 private:
  std::map<size_t, size_t> places_;    // by unrecorded row: its row in `values_`
  std::map<size_t, Ensemble> values_;  // by node
};

}  // namespace lockstep
