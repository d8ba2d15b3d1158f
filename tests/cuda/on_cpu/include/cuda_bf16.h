#pragma once

#include "tests/cuda/on_cpu/arithmetic.hpp"

struct __nv_bfloat16 {
  uint16_t bits;
};

inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {lockstep::to_bf16_bits(value)}; }
inline float __bfloat162float(__nv_bfloat16 value) { return cuda_on_cpu::from_bf16(value.bits); }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
