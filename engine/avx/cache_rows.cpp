#include "engine/avx/cache_rows.hpp"

#include <algorithm>
#include <cmath>

#include "engine/precision.hpp"

namespace lockstep::avx {
namespace {

constexpr size_t block = 32;

void put_bits(std::byte* out, uint16_t bits) { std::memcpy(out, &bits, sizeof bits); }

// The first value of the largest size, or NaN if there is one, which then fills the block.
float extreme(const float* values) {
  float found = 0;
  for (size_t i = 0; i < block; ++i) {
    if (std::abs(values[i]) > std::abs(found) || std::isnan(values[i])) found = values[i];
  }
  return found;
}

// Writes the scale, and returns what to multiply by: 0 where the levels do not matter.
float put_scale(std::byte* out, float scale) {
  put_bits(out, to_f16_bits(scale));
  return std::isnormal(scale) ? 1 / scale : 0;
}

void encode_q8_0(const float* values, std::byte* out) {
  const float inverse = put_scale(out, std::abs(extreme(values)) / 127);
  for (size_t i = 0; i < block; ++i) {
    out[2 + i] = static_cast<std::byte>(
        inverse == 0 ? 0 : static_cast<int8_t>(std::round(values[i] * inverse)));
  }
}

void encode_q4_0(const float* values, std::byte* out) {
  const float inverse = put_scale(out, extreme(values) / -8);
  const auto level = [&](float value) {
    return inverse == 0 ? 8 : std::min(15, static_cast<int>(value * inverse + 8.5F));
  };
  for (size_t i = 0; i < block / 2; ++i)
    out[2 + i] = static_cast<std::byte>(level(values[i]) | level(values[16 + i]) << 4);
}

}  // namespace

void encode_cache_row(WeightType type, std::span<const float> values, std::byte* out) {
  if (type == WeightType::F32) {
    std::memcpy(out, values.data(), values.size_bytes());
  } else if (info(type).block_values == 1) {
    const auto bits_of = type == WeightType::F16 ? to_f16_bits : to_bf16_bits;
    for (size_t i = 0; i < values.size(); ++i) put_bits(out + 2 * i, bits_of(values[i]));
  } else {
    const auto encode = type == WeightType::Q8_0 ? encode_q8_0 : encode_q4_0;
    for (size_t i = 0; i < values.size(); i += block) encode(&values[i], out + bytes_for(type, i));
  }
}

}  // namespace lockstep::avx
