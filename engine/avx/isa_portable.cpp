#include <bit>
#include <cstddef>
#include <cstdint>

#include "engine/avx/kernels.hpp"

#define LOCKSTEP_ISA portable
#define LOCKSTEP_SIMD inline

// Whatever the compiler makes of 16-byte vectors on the baseline CPU: SSE2 or plain scalars.
namespace lockstep::avx::portable {

constexpr const char* name = "portable";
constexpr size_t lanes = 4;
constexpr size_t tile_outputs = 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr IntegerKernels integer_kernels{};

bool supported() { return true; }

template <typename Narrow>
inline Ints widen(const std::byte* at) {
  Ints wide{};
  for (size_t i = 0; i < lanes; ++i) wide[i] = +load_unaligned<Narrow>(at + i * sizeof(Narrow));
  return wide;
}

inline Vec splat(float value) { return Vec{value, value, value, value}; }
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline float sum(Vec values) { return (values[0] + values[2]) + (values[1] + values[3]); }
inline float read_f16(const std::byte* at) {
  const uint32_t bits = load_unaligned<uint16_t>(at);
  const uint32_t magnitude = (bits & 0x7FFF) << 13;
  // Multiplying moves the exponent's bias from 15 to 127, and is right for subnormals too.
  const float size = (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(magnitude | 0x7F800000)
                                               : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -size : size;
}
inline Vec widen_f16(const std::byte* at) {
  return Vec{read_f16(at), read_f16(at + 2), read_f16(at + 4), read_f16(at + 6)};
}
inline Ints widen_u16(const std::byte* at) { return widen<uint16_t>(at); }
inline Ints widen_i8(const std::byte* at) { return widen<int8_t>(at); }
inline Ints widen_u8(const std::byte* at) { return widen<uint8_t>(at); }

}  // namespace lockstep::avx::portable

#include "engine/avx/kernels/table.hpp"
