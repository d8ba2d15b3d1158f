#pragma once

#include <cuda_runtime.h>

#include "tests/cuda/on_cpu/arithmetic.hpp"

struct __half {
  uint16_t bits;
};

inline __half __float2half_rn(float value) { return {lockstep::to_f16_bits(value)}; }
inline float __half2float(__half value) { return cuda_on_cpu::from_f16(value.bits); }
inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half value) { return value.bits; }
