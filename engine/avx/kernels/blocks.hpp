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

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q4_0>(const std::byte* group, float* out) {
  const float scale = read_f16(group);
  for (size_t i = 0; i < 16; i += lanes) {
    const Ints pairs = widen_u8(group + 2 + i);
    store(out + i, to_floats((pairs & 15) - 8) * scale);
    store(out + 16 + i, to_floats((pairs >> 4) - 8) * scale);
  }
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
