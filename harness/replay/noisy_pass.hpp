#pragma once

#include "harness/numerics/ensemble.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {

// An ensemble's way through a graph from its inputs alone, with no trace to start again from.
struct NoisyPass {
  const reference::Graph& graph;
  const Timeline& timeline;
  const Numerics& numerics;
  reference::Compute compute;
  QkOrder engines_order = graph.qk_order;
  size_t noisy_runs = usual_noisy_runs;
  bool rounds_every_run = false;  // as in OpReplay
  const Trace* inputs = nullptr;  // of a graph that takes tensors

  // Calls take(node, values) for each stretch of rows of the wanted nodes, in order.
  void run(const std::vector<bool>& wanted,
           const std::function<void(size_t node, const Ensemble& values)>& take) const;
};

}  // namespace lockstep
