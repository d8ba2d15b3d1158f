#pragma once

#include "harness/numerics/rounding.hpp"

// The roundings of engines that quantise inputs, a cache or weights by a scheme.
namespace lockstep {

// `ways` are those that the engine may take without any scheme.
std::vector<Rounding> with_schemes(const RowOfNode& where, std::vector<Rounding> ways);

// Whether the rounding of a node's input depends on the other rows of its step.
bool rounds_whole_steps(const reference::Node& node, const Numerics& numerics);

}  // namespace lockstep
