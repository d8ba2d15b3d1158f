#pragma once

#include "engine/avx/kernels/vector_math.hpp"

// Each weight type decodes a group of values: one block, or 32 values of a type without blocks.
namespace lockstep::avx::LOCKSTEP_ISA {

template <WeightType Type>
inline constexpr size_t group_values = info(Type).block_values == 1 ? 32 : info(Type).block_values;

template <WeightType Type>
void decode_group(const std::byte* group, float* out);

template <>
LOCKSTEP_SIMD void decode_group<WeightType::F32>(const std::byte* group, float* out) {
  for (size_t i = 0; i < 32; i += lanes) store(out + i, load(group + 4 * i));
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::F16>(const std::byte* group, float* out) {
  for (size_t i = 0; i < 32; i += lanes) store(out + i, widen_f16(group + 2 * i));
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::BF16>(const std::byte* group, float* out) {
  for (size_t i = 0; i < 32; i += lanes) {
    store(out + i, reinterpret_cast<Vec>(widen_u16(group + 2 * i) << 16));
  }
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q8_0>(const std::byte* group, float* out) {
  const float scale = read_f16(group);
  for (size_t i = 0; i < 32; i += lanes) store(out + i, to_floats(widen_i8(group + 2 + i)) * scale);
}

// 32 values from 16 bytes of nibbles, with a fifth bit for each from `high`.
LOCKSTEP_SIMD void decode_nibbles(const std::byte* nibbles, int32_t high, int zero, float scale,
                                  float* out) {
  Ints lane{};
  for (size_t i = 0; i < lanes; ++i) lane[i] = static_cast<int32_t>(i);
  for (size_t i = 0; i < 16; i += lanes) {
    const Ints pairs = widen_u8(nibbles + i);
    const Ints bits = (Ints{} + (high >> i)) >> lane;
    store(out + i, to_floats(((pairs & 15) | (bits & 1) << 4) - zero) * scale);
    store(out + 16 + i, to_floats((pairs >> 4 | (bits >> 12 & 16)) - zero) * scale);
  }
}

LOCKSTEP_SIMD void add_minimum(float minimum, float* out) {
  for (size_t i = 0; i < 32; i += lanes) store(out + i, load(out + i) + minimum);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q4_0>(const std::byte* group, float* out) {
  decode_nibbles(group + 2, 0, 8, read_f16(group), out);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q4_1>(const std::byte* group, float* out) {
  decode_nibbles(group + 4, 0, 0, read_f16(group), out);
  add_minimum(read_f16(group + 2), out);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q5_0>(const std::byte* group, float* out) {
  decode_nibbles(group + 6, load_unaligned<int32_t>(group + 2), 16, read_f16(group), out);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q5_1>(const std::byte* group, float* out) {
  decode_nibbles(group + 8, load_unaligned<int32_t>(group + 4), 0, read_f16(group), out);
  add_minimum(read_f16(group + 2), out);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::IQ4_NL>(const std::byte* group, float* out) {
  static constexpr std::array<float, 16> levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1,    13,   25,  38,  53,  69,  89,  113};
  const float scale = read_f16(group);
  for (size_t i = 0; i < 16; ++i) {
    const auto pair = std::to_integer<size_t>(group[2 + i]);
    out[i] = scale * levels[pair & 15];
    out[16 + i] = scale * levels[pair >> 4];
  }
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
