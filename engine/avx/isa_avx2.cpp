#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "model/weight.hpp"

#define LOCKSTEP_ISA avx2
#define LOCKSTEP_SIMD __attribute__((target("avx2,fma,f16c"))) inline

namespace lockstep::avx::avx2 {

constexpr const char* name = "avx2";
constexpr size_t lanes = 8;
constexpr size_t tile_outputs = 6;
constexpr size_t integer_vectors = 1;
using Shorts = int16_t __attribute__((vector_size(32)));
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

// Every CPU with these two has F16C as well.
bool supported() {
  return __builtin_cpu_supports("avx2") != 0 && __builtin_cpu_supports("fma") != 0;
}

LOCKSTEP_SIMD __m128i load_8_bytes(const std::byte* at) {
  return _mm_cvtsi64_si128(load_unaligned<int64_t>(at));
}
LOCKSTEP_SIMD __m128i load_16_bytes(const std::byte* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}

LOCKSTEP_SIMD Vec splat(float value) { return _mm256_set1_ps(value); }
LOCKSTEP_SIMD Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LOCKSTEP_SIMD float sum(Vec values) {
  const __m128 halves = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  return (halves[0] + halves[2]) + (halves[1] + halves[3]);
}
LOCKSTEP_SIMD float read_f16(const std::byte* at) {
  return _cvtsh_ss(load_unaligned<uint16_t>(at));
}
LOCKSTEP_SIMD Vec widen_f16(const std::byte* at) { return _mm256_cvtph_ps(load_16_bytes(at)); }
LOCKSTEP_SIMD Ints widen_u16(const std::byte* at) {
  return reinterpret_cast<Ints>(_mm256_cvtepu16_epi32(load_16_bytes(at)));
}
LOCKSTEP_SIMD Ints widen_i8(const std::byte* at) {
  return reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(load_8_bytes(at)));
}
LOCKSTEP_SIMD Ints widen_u8(const std::byte* at) {
  return reinterpret_cast<Ints>(_mm256_cvtepu8_epi32(load_8_bytes(at)));
}
LOCKSTEP_SIMD void narrow_i8(Ints values, int8_t* out) {
  const auto all = reinterpret_cast<__m256i>(values);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), _mm_packs_epi16(shorts, shorts));
}

template <typename Vector>
LOCKSTEP_SIMD __m256i raw(Vector values) {
  return reinterpret_cast<__m256i>(values);
}
// Each multiplies element by element and adds neighbours. The bytes of `a` are unsigned.
LOCKSTEP_SIMD Shorts multiply_byte_pairs(Ints a, Ints b) {
  return reinterpret_cast<Shorts>(_mm256_maddubs_epi16(raw(a), raw(b)));
}
LOCKSTEP_SIMD Ints multiply_short_pairs(Shorts a, Shorts b) {
  return reinterpret_cast<Ints>(_mm256_madd_epi16(raw(a), raw(b)));
}

}  // namespace lockstep::avx::avx2

#include "engine/avx/kernels/integer_products.hpp"
#include "engine/avx/kernels/table.hpp"
