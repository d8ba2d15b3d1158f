#include "harness/synth/quantize.hpp"

#include <algorithm>
#include <cmath>

#include "engine/precision.hpp"

namespace lockstep {
namespace {

template <typename Value>
void put(std::byte* at, Value value) {
  std::memcpy(at, &value, sizeof value);
}

int level(float value, float scale, int lowest, int highest) {
  return scale == 0 ? 0 : std::clamp(static_cast<int>(std::lround(value / scale)), lowest, highest);
}

float extreme(std::span<const float> values) {
  return std::ranges::max(values, {}, [](float value) { return std::abs(value); });
}

void encode_q8_0(std::span<const float> values, std::byte* block) {
  const float scale = std::abs(extreme(values)) / 127;
  put(block, to_f16_bits(scale));
  for (size_t i = 0; i < 32; ++i)
    put(block + 2 + i, static_cast<int8_t>(level(values[i], scale, -127, 127)));
}

void encode_q4_0(std::span<const float> values, std::byte* block) {
  const float scale = extreme(values) / -8;
  put(block, to_f16_bits(scale));
  for (size_t i = 0; i < 32; ++i) {
    block[2 + i % 16] |=
        static_cast<std::byte>((level(values[i], scale, -8, 7) + 8) << (i / 16 * 4));
  }
}

void encode(WeightType type, std::span<const float> values, std::byte* block) {
  switch (type) {
    case WeightType::F32: return put(block, values[0]);
    case WeightType::F16: return put(block, to_f16_bits(values[0]));
    case WeightType::BF16: return put(block, to_bf16_bits(values[0]));
    case WeightType::Q8_0: return encode_q8_0(values, block);
    case WeightType::Q4_0: return encode_q4_0(values, block);
  }
}

}  // namespace

void quantize(WeightType type, std::span<const float> values, std::span<std::byte> out) {
  const WeightTypeInfo& format = info(type);
  for (size_t block = 0; block < values.size() / format.block_values; ++block) {
    encode(type, values.subspan(block * format.block_values, format.block_values),
           &out[block * format.block_bytes]);
  }
}

float round_like(WeightType type, float value) {
  if (type == WeightType::F16) return round_to(Precision::F16, value);
  return type == WeightType::BF16 ? round_to(Precision::Bf16, value) : value;
}

}  // namespace lockstep
