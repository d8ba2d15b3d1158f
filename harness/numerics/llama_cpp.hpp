#pragma once

#include "harness/numerics/rounding.hpp"

namespace lockstep {

// How the CPU kernels of llama.cpp round. The setting `ggml_kernels` asks for these.
std::span<const RoundingRule> llama_cpp_rules();

}  // namespace lockstep
