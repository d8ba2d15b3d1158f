#pragma once

#include "model/weight.hpp"

// The integers inside quantised weights, eight at a time, for kernels on any backend. A weight is
//   f16 scale * run's scale * (level - zero) + minimum_sign * f16 minimum * run's minimum.
namespace lockstep::engine {

struct LevelLayout {
  int bits = 0;  // 0 for a type without levels
  int zero = 0;
  unsigned run_values = 32;
  unsigned scale_at = 0;  // in bytes from the start of a block, like minimum_at
  unsigned minimum_at = 0;
  int minimum_sign = 0;  // 0 if there is no minimum
};

constexpr LevelLayout level_layout(WeightType type) {
  switch (type) {
    case WeightType::Q8_0:
    case WeightType::IQ4_NL: return {8, 128};
    case WeightType::Q4_0: return {4, 8};
    case WeightType::Q4_1: return {4, 0, 32, 0, 2, 1};
    case WeightType::Q5_0: return {5, 16};
    case WeightType::Q5_1: return {5, 0, 32, 0, 2, 1};
    case WeightType::Q2_K: return {2, 0, 16, 80, 82, -1};
    case WeightType::Q3_K: return {3, 4, 16, 108};
    case WeightType::Q4_K: return {4, 0, 32, 0, 2, -1};
    case WeightType::Q5_K: return {5, 0, 32, 0, 2, -1};
    case WeightType::Q6_K: return {6, 32, 16, 208};
    default: return {};
  }
}

// Eight unsigned levels, a byte each.
struct Levels {
  uint32_t words[2];

  LOCKSTEP_HOST_DEVICE uint32_t operator[](unsigned i) const {
    return words[i / 4] >> (i % 4 * 8) & 255;
  }
  // With `high` from bit `shift` on.
  LOCKSTEP_HOST_DEVICE Levels below(Levels high, int shift) const {
    return {{words[0] | high.words[0] << shift, words[1] | high.words[1] << shift}};
  }
};

struct LevelsInRun {
  Levels levels;
  int scale = 1;
  int minimum = 1;
};

// In all that follows, `i` is the index in the block of the first of the eight values.
namespace levels {

using Bytes = const std::byte*;

LOCKSTEP_HOST_DEVICE int u8_at(Bytes at) { return static_cast<int>(*at); }

// On a device every block is aligned to two bytes, and no further.
LOCKSTEP_HOST_DEVICE uint32_t u16_at(Bytes at) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const uint16_t*>(at);
#else
  return load_unaligned<uint16_t>(at);
#endif
}
LOCKSTEP_HOST_DEVICE uint32_t u32_at(Bytes at) { return u16_at(at) | u16_at(at + 2) << 16; }

// `width` bits from each of eight bytes.
LOCKSTEP_HOST_DEVICE Levels plane(Bytes at, unsigned shift, int width) {
  const uint32_t mask = ((1U << width) - 1) * 0x01010101U;
  return {{u32_at(at) >> shift & mask, u32_at(at + 4) >> shift & mask}};
}

// The eight bits of one byte. The factor moves bit i of a nibble to the start of byte i.
LOCKSTEP_HOST_DEVICE Levels spread_bits(uint32_t bits) {
  return {{(bits & 15) * 0x00204081U & 0x01010101U, (bits >> 4) * 0x00204081U & 0x01010101U}};
}

LOCKSTEP_HOST_DEVICE Levels nibbles_of_32(Bytes at, unsigned i) {
  return plane(at + i % 16, i / 16 * 4, 4);
}
LOCKSTEP_HOST_DEVICE Levels five_bits_of_32(Bytes at, unsigned i) {
  return nibbles_of_32(at + 4, i).below(spread_bits(u8_at(at + i / 8)), 4);
}
LOCKSTEP_HOST_DEVICE Levels two_bits_of_256(Bytes at, unsigned i) {
  return plane(at + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2);
}
LOCKSTEP_HOST_DEVICE Levels one_bit_of_256(Bytes at, unsigned i) {
  return plane(at + i % 32, i / 32, 1);
}

LOCKSTEP_HOST_DEVICE Levels q8_0(Bytes block, unsigned i) {
  constexpr uint32_t signs = 0x80808080;
  return {{u32_at(block + 2 + i) ^ signs, u32_at(block + 6 + i) ^ signs}};
}

LOCKSTEP_HOST_DEVICE Levels iq4_nl(Bytes block, unsigned i) {
  // The 16 uneven levels, plus 128, stay in registers this way.
  constexpr uint64_t lower = 0x766A'5D4F'3F2D'1801;
  constexpr uint64_t upper = 0xF1D9'C5B5'A699'8D81;
  const Levels choices = nibbles_of_32(block + 2, i);
  Levels chosen{};
  for (unsigned j = 0; j < 8; ++j) {
    const uint32_t level = (choices[j] < 8 ? lower : upper) >> (choices[j] % 8 * 8) & 255;
    chosen.words[j / 4] |= level << (j % 4 * 8);
  }
  return chosen;
}

LOCKSTEP_HOST_DEVICE LevelsInRun q2_k(Bytes block, unsigned i) {
  const int both = u8_at(block + i / 16);
  return {two_bits_of_256(block + 16, i), both & 15, both >> 4};
}

LOCKSTEP_HOST_DEVICE LevelsInRun q3_k(Bytes block, unsigned i) {
  const unsigned run = i / 16;
  const int low = u8_at(block + 96 + run % 8) >> (run / 8 * 4) & 15;
  const int high = u8_at(block + 104 + run % 4) >> (run / 4 * 2) & 3;
  return {two_bits_of_256(block + 32, i).below(one_bit_of_256(block, i), 2),
          (low | high << 4) - 32};
}

// Q4_K, and Q5_K, which has a plane of fifth bits before its nibbles.
LOCKSTEP_HOST_DEVICE LevelsInRun with_minimums(Bytes block, unsigned i, bool has_fifth_bits) {
  const Bytes packed = block + 4 + i / 32 % 4;
  const int scales = u8_at(packed);
  const int minimums = u8_at(packed + 4);
  const int shared = u8_at(packed + 8);
  const Levels low =
      plane(block + (has_fifth_bits ? 48 : 16) + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
  return {has_fifth_bits ? low.below(one_bit_of_256(block + 16, i), 4) : low,
          i < 128 ? scales & 63 : (shared & 15) | (scales >> 6 << 4),
          i < 128 ? minimums & 63 : (shared >> 4) | (minimums >> 6 << 4)};
}

LOCKSTEP_HOST_DEVICE LevelsInRun q6_k(Bytes block, unsigned i) {
  const Levels low = plane(block + i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4);
  return {low.below(two_bits_of_256(block + 128, i), 4), (u8_at(block + 192 + i / 16) ^ 128) - 128};
}

}  // namespace levels

template <WeightType Type>
LOCKSTEP_HOST_DEVICE LevelsInRun read_levels(const std::byte* block, unsigned i) {
  using namespace levels;
  switch (Type) {
    case WeightType::Q8_0: return {q8_0(block, i)};
    case WeightType::Q4_0: return {nibbles_of_32(block + 2, i)};
    case WeightType::Q4_1: return {nibbles_of_32(block + 4, i)};
    case WeightType::Q5_0: return {five_bits_of_32(block + 2, i)};
    case WeightType::Q5_1: return {five_bits_of_32(block + 4, i)};
    case WeightType::Q2_K: return q2_k(block, i);
    case WeightType::Q3_K: return q3_k(block, i);
    case WeightType::Q4_K: return with_minimums(block, i, false);
    case WeightType::Q5_K: return with_minimums(block, i, true);
    case WeightType::Q6_K: return q6_k(block, i);
    case WeightType::IQ4_NL: return {iq4_nl(block, i)};
    default: return {};
  }
}

// As constants, which device code can use.
template <WeightType Type>
inline constexpr LevelLayout layout_of = level_layout(Type);
template <WeightType Type>
inline constexpr unsigned block_values = info(Type).block_values;
template <WeightType Type>
inline constexpr unsigned block_bytes = info(Type).block_bytes;

}  // namespace lockstep::engine
