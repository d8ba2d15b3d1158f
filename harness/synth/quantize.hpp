#pragma once

#include "model/weight.hpp"

namespace lockstep {

// Stores `values` in `out`, which is zeroed and of the right size.
void quantize(WeightType type, std::span<const float> values, std::span<std::byte> out);

// Rounds to a 16-bit type; leaves the value alone for any other.
float round_like(WeightType type, float value);

}  // namespace lockstep
