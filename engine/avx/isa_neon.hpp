#pragma once

#include <arm_neon.h>

#include <cstddef>
#include <cstdint>

#include "model/weight.hpp"

// The primitives of 64-bit ARM, with or without its dot products.
namespace lockstep::avx::LOCKSTEP_ISA {

constexpr size_t lanes = 4;
constexpr size_t tile_outputs = 8;
constexpr size_t integer_vectors = 2;
using Shorts = int16_t __attribute__((vector_size(16)));
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

LOCKSTEP_SIMD uint16x4_t load_4_shorts(const std::byte* at) {
  return vcreate_u16(load_unaligned<uint64_t>(at));
}

LOCKSTEP_SIMD Vec splat(float value) { return vdupq_n_f32(value); }
LOCKSTEP_SIMD Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
LOCKSTEP_SIMD float sum(Vec values) { return vaddvq_f32(values); }
LOCKSTEP_SIMD float read_f16(const std::byte* at) {
  return vcvt_f32_f16(vcreate_f16(load_unaligned<uint16_t>(at)))[0];
}
LOCKSTEP_SIMD Vec widen_f16(const std::byte* at) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_4_shorts(at)));
}
LOCKSTEP_SIMD Ints widen_u16(const std::byte* at) {
  return reinterpret_cast<Ints>(vmovl_u16(load_4_shorts(at)));
}
LOCKSTEP_SIMD Ints widen_i8(const std::byte* at) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_unaligned<uint32_t>(at)))));
}
LOCKSTEP_SIMD Ints widen_u8(const std::byte* at) {
  return reinterpret_cast<Ints>(
      vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_unaligned<uint32_t>(at))))));
}
LOCKSTEP_SIMD void narrow_i8(Ints values, int8_t* out) {
  const int16x4_t shorts = vmovn_s32(values);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  std::memcpy(out, &bytes, lanes);
}

LOCKSTEP_SIMD int8x16_t bytes_of(Ints values) { return vreinterpretq_s8_s32(values); }

// Each multiplies element by element and adds neighbours. The bytes of `a` are from 0 to 127.
LOCKSTEP_SIMD Shorts multiply_byte_pairs(Ints a, Ints b) {
  return vpaddq_s16(vmull_s8(vget_low_s8(bytes_of(a)), vget_low_s8(bytes_of(b))),
                    vmull_high_s8(bytes_of(a), bytes_of(b)));
}
LOCKSTEP_SIMD Ints multiply_short_pairs(Shorts a, Shorts b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
