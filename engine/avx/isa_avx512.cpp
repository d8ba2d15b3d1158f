#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "engine/model/weight.hpp"

#define LOCKSTEP_ISA avx512
#define LOCKSTEP_SIMD __attribute__((target("avx512f,avx2,fma,f16c"))) inline

namespace lockstep::avx::avx512 {

constexpr const char* name = "avx512";
constexpr size_t lanes = 16;
constexpr size_t tile_outputs = 12;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

bool supported() { return __builtin_cpu_supports("avx512f") != 0; }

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

}  // namespace lockstep::avx::avx512

#include "engine/avx/kernels/table.hpp"
