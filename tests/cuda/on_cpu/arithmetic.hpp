#pragma once

#include <bit>
#include <cmath>

#include "model/precision.hpp"
#include "reference/codecs/dequantize.hpp"

namespace cuda_on_cpu {

inline float from_f16(uint16_t bits) {
  return static_cast<float>(lockstep::reference::f16_value(bits));
}
inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// A tensor core adds this many exact products to its f32 sum at once, and cuts off the excess bits.
inline constexpr unsigned tensor_core_depth = 16;

inline float tensor_core_add(float sum, double products) {
  const double exact = sum + products;
  const auto nearest = static_cast<float>(exact);
  return std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0F) : nearest;
}

}  // namespace cuda_on_cpu
