#pragma once

#include "harness/matching/probe.hpp"

namespace lockstep::matching {

using Pairs = std::map<size_t, Candidate>;  // by node

// Rounding alone, even in 8 bits, leaves a tensor nearer to its node than this.
inline constexpr double rounding_distance = 0.05;

// Goes through the graph a layer at a time, and computes each node from the tensors that have been
// paired before it. A node and a tensor pair up if each is the other's nearest. They need not
// agree: that is for replay to say. Those in `expected` pair up however far apart they are.
Pairs walk(const Probe& probe, const reference::Compute& compute, const Pairs& expected,
           std::optional<size_t> reserved_tensor);

}  // namespace lockstep::matching
