#pragma once

#include "harness/capture/llama_cpp/graph_listing.hpp"

namespace lockstep {

enum class Observe {
  All,   // every node that has a row for each token
  Kept,  // only those that any backend must keep in memory, so that fused kernels stay on
  Logits,
};

// Gives the nodes their layers, and names those that are to be recorded.
void choose_sites(std::vector<GraphListing::Node>& nodes, Observe observe);

}  // namespace lockstep
