#pragma once

#include "model/weight.hpp"

namespace lockstep::reference {

// Replaces one token's keys or values by what a cache of that type gives back: f32, f16, bf16, or
// ggml's q8_0 or q4_0.
void round_as_cached(WeightType type, std::span<double> values);

}  // namespace lockstep::reference
