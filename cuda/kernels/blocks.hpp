#pragma once

#include <cuda_fp16.h>

#include <cmath>

#include "engine/model/weight.hpp"

// Decodes eight neighbouring weights, which is one thread's share. This compiles for the host too,
// so that it is tested without a GPU.
namespace lockstep::cuda {

inline constexpr unsigned octet = 8;

struct Octet {
  float values[octet];
};

// On the device, rows of a type without blocks are padded to whole octets, which aligns them.
constexpr size_t device_pitch(WeightType type, size_t cols) {
  return bytes_for(type, rounded_up(cols, octet));
}

namespace blocks {

using Bytes = const std::byte*;

// Every block is aligned to two bytes, and no further.
LOCKSTEP_HOST_DEVICE uint32_t u16_at(Bytes at) { return *reinterpret_cast<const uint16_t*>(at); }
LOCKSTEP_HOST_DEVICE uint32_t u32_at(Bytes at) { return u16_at(at) | u16_at(at + 2) << 16; }
LOCKSTEP_HOST_DEVICE int u8_at(Bytes at) { return static_cast<int>(*at); }

LOCKSTEP_HOST_DEVICE float from_f16(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}
LOCKSTEP_HOST_DEVICE float from_bits(uint32_t bits) {
  return load_unaligned<float>(reinterpret_cast<Bytes>(&bits));
}
LOCKSTEP_HOST_DEVICE float f16_at(Bytes at) { return from_f16(u16_at(at)); }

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

// `width` bits from each of eight bytes.
LOCKSTEP_HOST_DEVICE Levels plane(Bytes at, unsigned shift, int width) {
  const uint32_t mask = ((1U << width) - 1) * 0x01010101U;
  return {{u32_at(at) >> shift & mask, u32_at(at + 4) >> shift & mask}};
}

// The eight bits of one byte. The factor moves bit i of a nibble to the start of byte i.
LOCKSTEP_HOST_DEVICE Levels spread_bits(uint32_t bits) {
  return {{(bits & 15) * 0x00204081U & 0x01010101U, (bits >> 4) * 0x00204081U & 0x01010101U}};
}

// (level - zero) * scale + offset
LOCKSTEP_HOST_DEVICE Octet scaled(Levels levels, float zero, float scale, float offset = 0) {
  Octet out;
  for (unsigned i = 0; i < octet; ++i) {
    // A level in the low bits of 2^23 is a float already, and converting is slow on a GPU.
    const float level = from_bits(0x4B000000 | levels[i]) - (0x1p23F + zero);
    out.values[i] = fmaf(level, scale, offset);
  }
  return out;
}

// In all that follows, `i` is the index in the block of the first of the eight values.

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

LOCKSTEP_HOST_DEVICE Octet q8_0(Bytes block, unsigned i) {
  constexpr uint32_t signs = 0x80808080;
  return scaled({{u32_at(block + 2 + i) ^ signs, u32_at(block + 6 + i) ^ signs}}, 128,
                f16_at(block));
}

LOCKSTEP_HOST_DEVICE Octet iq4_nl(Bytes block, unsigned i) {
  // The 16 signed levels, a byte each, stay in registers this way.
  constexpr uint64_t negative = 0xF6EA'DDCF'BFAD'9881;
  constexpr uint64_t positive = 0x7159'4535'2619'0D01;
  const Levels choices = nibbles_of_32(block + 2, i);
  Octet out;
  for (unsigned j = 0; j < octet; ++j) {
    const uint64_t levels = choices[j] < 8 ? negative : positive;
    out.values[j] = f16_at(block) * static_cast<int8_t>(levels >> (choices[j] % 8 * 8));
  }
  return out;
}

LOCKSTEP_HOST_DEVICE Octet q2_k(Bytes block, unsigned i) {
  const int both = u8_at(block + i / 16);
  return scaled(two_bits_of_256(block + 16, i), 0, f16_at(block + 80) * (both & 15),
                -f16_at(block + 82) * (both >> 4));
}

LOCKSTEP_HOST_DEVICE Octet q3_k(Bytes block, unsigned i) {
  const unsigned run = i / 16;
  const int low = u8_at(block + 96 + run % 8) >> (run / 8 * 4) & 15;
  const int high = u8_at(block + 104 + run % 4) >> (run / 4 * 2) & 3;
  return scaled(two_bits_of_256(block + 32, i).below(one_bit_of_256(block, i), 2), 4,
                f16_at(block + 108) * ((low | high << 4) - 32));
}

// Q4_K, and Q5_K, which has a plane of fifth bits before its nibbles.
LOCKSTEP_HOST_DEVICE Octet with_minimums(Bytes block, unsigned i, bool has_fifth_bits) {
  const Bytes packed = block + 4 + i / 32 % 4;
  const int scales = u8_at(packed);
  const int minimums = u8_at(packed + 4);
  const int shared = u8_at(packed + 8);
  const int scale = i < 128 ? scales & 63 : (shared & 15) | (scales >> 6 << 4);
  const int minimum = i < 128 ? minimums & 63 : (shared >> 4) | (minimums >> 6 << 4);
  const Levels low =
      plane(block + (has_fifth_bits ? 48 : 16) + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
  return scaled(has_fifth_bits ? low.below(one_bit_of_256(block + 16, i), 4) : low, 0,
                f16_at(block) * scale, -f16_at(block + 2) * minimum);
}

LOCKSTEP_HOST_DEVICE Octet q6_k(Bytes block, unsigned i) {
  const Levels low = plane(block + i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4);
  return scaled(low.below(two_bits_of_256(block + 128, i), 4), 32,
                f16_at(block + 208) * static_cast<int8_t>(block[192 + i / 16]));
}

// A pass reads each weight once, so it should not push anything else out of the caches.
LOCKSTEP_HOST_DEVICE uint4 stream_16_bytes(Bytes at) {
#ifdef __CUDA_ARCH__
  return __ldcs(reinterpret_cast<const uint4*>(at));
#else
  return load_unaligned<uint4>(at);
#endif
}

LOCKSTEP_HOST_DEVICE Octet floats(Bytes at) {
  const uint4 a = stream_16_bytes(at);
  const uint4 b = stream_16_bytes(at + 16);
  return {{from_bits(a.x), from_bits(a.y), from_bits(a.z), from_bits(a.w), from_bits(b.x),
           from_bits(b.y), from_bits(b.z), from_bits(b.w)}};
}

LOCKSTEP_HOST_DEVICE Octet halves(Bytes at, bool is_bf16) {
  const uint4 loaded = stream_16_bytes(at);
  const uint32_t pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
  Octet out;
  for (unsigned i = 0; i < octet / 2; ++i) {
    out.values[2 * i] = is_bf16 ? from_bits(pairs[i] << 16) : from_f16(pairs[i]);
    out.values[2 * i + 1] = is_bf16 ? from_bits(pairs[i] & 0xFFFF0000) : from_f16(pairs[i] >> 16);
  }
  return out;
}

template <WeightType Type>
inline constexpr unsigned block_values = info(Type).block_values;
template <WeightType Type>
inline constexpr unsigned block_bytes = info(Type).block_bytes;

}  // namespace blocks

// `column` is a multiple of eight.
template <WeightType Type>
LOCKSTEP_HOST_DEVICE Octet decode_octet(const std::byte* row, unsigned column) {
  using namespace blocks;
  const Bytes block = row + column / block_values<Type> * block_bytes<Type>;
  const unsigned i = column % block_values<Type>;
  switch (Type) {
    case WeightType::F32: return floats(block);
    case WeightType::F16: return halves(block, false);
    case WeightType::BF16: return halves(block, true);
    case WeightType::Q8_0: return q8_0(block, i);
    case WeightType::Q4_0: return scaled(nibbles_of_32(block + 2, i), 8, f16_at(block));
    case WeightType::Q4_1:
      return scaled(nibbles_of_32(block + 4, i), 0, f16_at(block), f16_at(block + 2));
    case WeightType::Q5_0: return scaled(five_bits_of_32(block + 2, i), 16, f16_at(block));
    case WeightType::Q5_1:
      return scaled(five_bits_of_32(block + 4, i), 0, f16_at(block), f16_at(block + 2));
    case WeightType::Q2_K: return q2_k(block, i);
    case WeightType::Q3_K: return q3_k(block, i);
    case WeightType::Q4_K: return with_minimums(block, i, false);
    case WeightType::Q5_K: return with_minimums(block, i, true);
    case WeightType::Q6_K: return q6_k(block, i);
    case WeightType::IQ4_NL: return iq4_nl(block, i);
  }
  return {};
}

// One value of a row of the KV cache, whose rows are not padded.
LOCKSTEP_HOST_DEVICE float cached_value(WeightType type, const std::byte* row, unsigned column) {
  using namespace blocks;
  if (type == WeightType::F32) return reinterpret_cast<const float*>(row)[column];
  if (type == WeightType::F16) return f16_at(row + 2 * column);
  if (type == WeightType::BF16) return from_bits(u16_at(row + 2 * column) << 16);
  const unsigned i = column % 32;
  if (type == WeightType::Q8_0) {
    const Bytes block = row + column / 32 * block_bytes<WeightType::Q8_0>;
    return f16_at(block) * static_cast<int8_t>(block[2 + i]);
  }
  const Bytes block = row + column / 32 * block_bytes<WeightType::Q4_0>;
  return f16_at(block) * ((u8_at(block + 2 + i % 16) >> (i / 16 * 4) & 15) - 8);
}

}  // namespace lockstep::cuda
