#pragma once

#include "harness/numerics/rounding.hpp"

namespace lockstep {

// How the kernels that llama.cpp can have chosen for this row round. The coarsest comes first.
// Empty for an op that they all compute plainly in f32.
std::vector<Rounding> llama_cpp_roundings(const RowOfNode& where);

}  // namespace lockstep
