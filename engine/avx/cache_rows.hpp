#pragma once

#include "model/weight.hpp"

namespace lockstep::avx {

// Stores one token's keys or values in a type that a cache can have. Blocks are made as ggml makes
// them, so that the same replay holds for other engines.
void encode_cache_row(WeightType type, std::span<const float> values, std::byte* out);

}  // namespace lockstep::avx
