#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "model/weight.hpp"

// The primitives of AVX-512, with or without VNNI.
namespace lockstep::avx::LOCKSTEP_ISA {

constexpr size_t lanes = 16;
constexpr size_t tile_outputs = 12;
constexpr size_t integer_vectors = 2;
using Shorts = int16_t __attribute__((vector_size(64)));
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

LOCKSTEP_SIMD __m128i load_16_bytes(const std::byte* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}
LOCKSTEP_SIMD __m256i load_32_bytes(const std::byte* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

LOCKSTEP_SIMD Vec splat(float value) { return _mm512_set1_ps(value); }
LOCKSTEP_SIMD Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LOCKSTEP_SIMD float sum(Vec values) { return _mm512_reduce_add_ps(values); }
LOCKSTEP_SIMD float read_f16(const std::byte* at) {
  return _cvtsh_ss(load_unaligned<uint16_t>(at));
}
LOCKSTEP_SIMD Vec widen_f16(const std::byte* at) { return _mm512_cvtph_ps(load_32_bytes(at)); }
LOCKSTEP_SIMD Ints widen_u16(const std::byte* at) {
  return reinterpret_cast<Ints>(_mm512_cvtepu16_epi32(load_32_bytes(at)));
}
LOCKSTEP_SIMD Ints widen_i8(const std::byte* at) {
  return reinterpret_cast<Ints>(_mm512_cvtepi8_epi32(load_16_bytes(at)));
}
LOCKSTEP_SIMD Ints widen_u8(const std::byte* at) {
  return reinterpret_cast<Ints>(_mm512_cvtepu8_epi32(load_16_bytes(at)));
}
LOCKSTEP_SIMD void narrow_i8(Ints values, int8_t* out) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                   _mm512_cvtepi32_epi8(reinterpret_cast<__m512i>(values)));
}

template <typename Vector>
LOCKSTEP_SIMD __m512i raw(Vector values) {
  return reinterpret_cast<__m512i>(values);
}
// Each multiplies element by element and adds neighbours. The bytes of `a` are unsigned.
LOCKSTEP_SIMD Shorts multiply_byte_pairs(Ints a, Ints b) {
  return reinterpret_cast<Shorts>(_mm512_maddubs_epi16(raw(a), raw(b)));
}
LOCKSTEP_SIMD Ints multiply_short_pairs(Shorts a, Shorts b) {
  return reinterpret_cast<Ints>(_mm512_madd_epi16(raw(a), raw(b)));
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
