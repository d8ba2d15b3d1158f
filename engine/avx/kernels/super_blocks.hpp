#pragma once

#include "engine/avx/kernels/blocks.hpp"

// The K-quants: 256 values in runs of 16 or 32, each run with a small scale of its own.
namespace lockstep::avx::LOCKSTEP_ISA {

// `width` bits from each of a run of bytes. A width of 0 gives zeros.
struct Plane {
  const std::byte* bytes;
  int shift;
  int width;
};

// 16 values: (the low bits, the high bits above them, less `zero`) * scale - minimum.
LOCKSTEP_SIMD void decode_run(Plane low, Plane high, int zero, float scale, float minimum,
                              float* out) {
  for (size_t i = 0; i < 16; i += lanes) {
    const Ints below = widen_u8(low.bytes + i) >> low.shift & ((1 << low.width) - 1);
    const Ints above = widen_u8(high.bytes + i) >> high.shift & ((1 << high.width) - 1);
    store(out + i, to_floats((below | above << low.width) - zero) * scale - minimum);
  }
}

inline int byte_of(const std::byte* bytes, int index) { return std::to_integer<int>(bytes[index]); }

// Each 32 bytes hold four stretches of 32 values.
inline Plane two_bit_plane(const std::byte* bytes, int run) {
  return {bytes + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2};
}

// 32 bytes hold all eight stretches.
inline Plane one_bit_plane(const std::byte* bytes, int run, int width = 1) {
  return {bytes + run % 2 * 16, run / 2, width};
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q2_K>(const std::byte* group, float* out) {
  const float scale = read_f16(group + 80);
  const float minimum = read_f16(group + 82);
#pragma GCC unroll 16
  for (int run = 0; run < 16; ++run) {
    const int both = byte_of(group, run);
    decode_run(two_bit_plane(group + 16, run), {group, 0, 0}, 0,
               scale * static_cast<float>(both & 15), minimum * static_cast<float>(both >> 4),
               out + 16 * run);
  }
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q3_K>(const std::byte* group, float* out) {
  const float scale = read_f16(group + 108);
#pragma GCC unroll 16
  for (int run = 0; run < 16; ++run) {
    const int low = byte_of(group + 96, run % 8) >> (run / 8 * 4) & 15;
    const int high = byte_of(group + 104, run % 4) >> (run / 4 * 2) & 3;
    decode_run(two_bit_plane(group + 32, run), one_bit_plane(group, run), 4,
               scale * static_cast<float>((low | high << 4) - 32), 0, out + 16 * run);
  }
}

// Q4_K, and Q5_K, which has a plane of fifth bits before its nibbles.
template <int HighBits>
LOCKSTEP_SIMD void decode_with_minimums(const std::byte* group, float* out) {
  const float scale = read_f16(group);
  const float minimum = read_f16(group + 2);
  const std::byte* nibbles = group + 16 + 32 * HighBits;
#pragma GCC unroll 16
  for (int run = 0; run < 16; ++run) {
    const std::byte* packed = group + 4 + run / 2 % 4;
    const int scales = byte_of(packed, 0);
    const int minimums = byte_of(packed, 4);
    const int shared = byte_of(packed, 8);
    const int own_scale = run < 8 ? scales & 63 : (shared & 15) | (scales >> 6 << 4);
    const int own_minimum = run < 8 ? minimums & 63 : (shared >> 4) | (minimums >> 6 << 4);
    decode_run({nibbles + run / 4 * 32 + run % 2 * 16, run / 2 % 2 * 4, 4},
               one_bit_plane(group + 16, run, HighBits), 0, scale * static_cast<float>(own_scale),
               minimum * static_cast<float>(own_minimum), out + 16 * run);
  }
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q4_K>(const std::byte* group, float* out) {
  decode_with_minimums<0>(group, out);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q5_K>(const std::byte* group, float* out) {
  decode_with_minimums<1>(group, out);
}

template <>
LOCKSTEP_SIMD void decode_group<WeightType::Q6_K>(const std::byte* group, float* out) {
  const float scale = read_f16(group + 208);
#pragma GCC unroll 16
  for (int run = 0; run < 16; ++run) {
    decode_run({group + run / 8 * 64 + run % 4 * 16, run / 4 % 2 * 4, 4},
               two_bit_plane(group + 128, run), 32,
               scale * static_cast<float>(load_unaligned<int8_t>(group + 192 + run)), 0,
               out + 16 * run);
  }
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
