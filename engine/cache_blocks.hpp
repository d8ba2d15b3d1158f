#pragma once

#include <cfloat>
#include <cmath>

#include "model/weight.hpp"

// How every backend quantises 32 values of the cache. `to_f16` gives the bits of a half.
namespace lockstep::engine {

inline constexpr size_t cache_block = 32;

// The first value of the largest size, or NaN if there is one, which then fills the block.
LOCKSTEP_HOST_DEVICE float extreme_of_block(const float* values) {
  float found = 0;
  for (size_t i = 0; i < cache_block; ++i) {
    if (std::abs(values[i]) > std::abs(found) || std::isnan(values[i])) found = values[i];
  }
  return found;
}

template <typename ToF16>
LOCKSTEP_HOST_DEVICE void encode_cache_block(WeightType type, const float* values,
                                             const ToF16& to_f16, std::byte* out) {
  const float extreme = extreme_of_block(values);
  const float scale = type == WeightType::Q8_0 ? std::abs(extreme) / 127 : extreme / -8;
  const uint16_t bits = to_f16(scale);
  std::memcpy(out, &bits, sizeof bits);
  // Without a normal scale the levels do not matter.
  const float inverse = std::abs(scale) >= FLT_MIN && std::abs(scale) <= FLT_MAX ? 1 / scale : 0;
  const auto nibble = [&](float value) {
    const int level = inverse == 0 ? 8 : static_cast<int>(value * inverse + 8.5F);
    return level < 15 ? level : 15;
  };
  for (size_t i = 0; type == WeightType::Q8_0 && i < cache_block; ++i) {
    out[2 + i] = static_cast<std::byte>(
        inverse == 0 ? 0 : static_cast<int8_t>(std::round(values[i] * inverse)));
  }
  for (size_t i = 0; type == WeightType::Q4_0 && i < cache_block / 2; ++i)
    out[2 + i] = static_cast<std::byte>(nibble(values[i]) | nibble(values[16 + i]) << 4);
}

}  // namespace lockstep::engine
