#pragma once

// The kernels are written once. Each isa_*.cpp defines its vector types and primitives in namespace
// LOCKSTEP_ISA, then includes this file. Every function that touches a vector is LOCKSTEP_SIMD: a
// compiler flag instead would let AVX code leak into inline functions that all CPUs share.

#include "engine/avx/kernels.hpp"
#include "engine/avx/kernels/attention_tiles.hpp"
#include "engine/avx/kernels/linear.hpp"
#include "engine/avx/kernels/rowwise.hpp"

namespace lockstep::avx::LOCKSTEP_ISA {

const Kernels& kernels() {
  static constexpr Kernels table{
      name,      supported,    packed_rows,      decode,         linear_direct,
      pack,      linear_panel, bias_and_cap,     rms_norm,       rope,
      attention, add,          gated_activation, integer_kernels};
  return table;
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
