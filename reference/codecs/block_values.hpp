#pragma once

#include "model/weight.hpp"

// The exact value of each weight, written from the layouts alone. No backend may use this.
namespace lockstep::reference::blocks {

using Block = const std::byte*;

LOCKSTEP_HOST_DEVICE float float_with_bits(uint32_t bits) {
  return load_unaligned<float>(reinterpret_cast<const std::byte*>(&bits));
}

// Multiplying moves the exponent's bias from 15 to 127, and is right for subnormals too.
LOCKSTEP_HOST_DEVICE double half_at(Block at) {
  const uint32_t bits = load_unaligned<uint16_t>(at);
  const uint32_t size = (bits & 0x7FFF) << 13;
  const uint32_t infinite = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
  return float_with_bits((bits & 0x8000) << 16 | infinite | size) * 0x1p112F;
}

LOCKSTEP_HOST_DEVICE int byte_at(Block at) { return static_cast<int>(*at); }

// Field i of an array of `bits`-wide fields. They fill the lowest bits of `run` bytes, then the
// next bits of the same bytes, and when those are full the next `run` bytes.
LOCKSTEP_HOST_DEVICE int field_at(Block bytes, size_t i, size_t bits, size_t run) {
  const size_t per_run = run * 8 / bits;
  return byte_at(bytes + i / per_run * run + i % run) >> (i % per_run / run * bits) &
         ((1 << bits) - 1);
}

// Each of these gives value i of one block.

LOCKSTEP_HOST_DEVICE double f32(Block block, size_t /*i*/) { return load_unaligned<float>(block); }
LOCKSTEP_HOST_DEVICE double f16(Block block, size_t /*i*/) { return half_at(block); }
LOCKSTEP_HOST_DEVICE double bf16(Block block, size_t /*i*/) {
  return float_with_bits(uint32_t{load_unaligned<uint16_t>(block)} << 16);
}

// f16 scale, 32 signed bytes.
LOCKSTEP_HOST_DEVICE double q8_0(Block block, size_t i) {
  return half_at(block) * load_unaligned<int8_t>(block + 2 + i);
}

// f16 scale, 32 nibbles.
LOCKSTEP_HOST_DEVICE double q4_0(Block block, size_t i) {
  return half_at(block) * (field_at(block + 2, i, 4, 16) - 8);
}

// f16 scale, f16 minimum, 32 nibbles.
LOCKSTEP_HOST_DEVICE double q4_1(Block block, size_t i) {
  return half_at(block) * field_at(block + 4, i, 4, 16) + half_at(block + 2);
}

// 32 fifth bits, 32 nibbles.
LOCKSTEP_HOST_DEVICE int five_bits(Block bits, size_t i) {
  return 16 * field_at(bits, i, 1, 1) + field_at(bits + 4, i, 4, 16);
}

LOCKSTEP_HOST_DEVICE double q5_0(Block block, size_t i) {
  return half_at(block) * (five_bits(block + 2, i) - 16);
}
LOCKSTEP_HOST_DEVICE double q5_1(Block block, size_t i) {
  return half_at(block) * five_bits(block + 4, i) + half_at(block + 2);
}

LOCKSTEP_HOST_DEVICE int uneven_level(int nibble) {
  static constexpr int8_t levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
  return levels[nibble];
}

// f16 scale, 32 nibbles that choose among uneven levels.
LOCKSTEP_HOST_DEVICE double iq4_nl(Block block, size_t i) {
  return half_at(block) * uneven_level(field_at(block + 2, i, 4, 16));
}

// A K-quant has 256 values in groups, each with a small scale that multiplies the block's f16 one.

// 16 bytes of (scale, minimum) nibbles, 256 2-bit values, f16 scale, f16 scale of the minimums.
LOCKSTEP_HOST_DEVICE double q2_k(Block block, size_t i) {
  const int group = byte_at(block + i / 16);
  return half_at(block + 80) * (group & 15) * field_at(block + 16, i, 2, 32) -
         half_at(block + 82) * (group >> 4);
}

// 256 third bits, 256 2-bit values, the low nibbles and then the top bits of 16 scales, f16 scale.
LOCKSTEP_HOST_DEVICE double q3_k(Block block, size_t i) {
  const int scale =
      field_at(block + 96, i / 16, 4, 8) + 16 * field_at(block + 104, i / 16, 2, 4) - 32;
  return half_at(block + 108) * scale *
         (field_at(block + 32, i, 2, 32) + 4 * field_at(block, i, 1, 32) - 4);
}

// f16 scale, f16 scale of the minimums, then eight 6-bit scales and minimums in 12 bytes: four of
// each in the low bits of a byte, and the others split between a nibble and those bytes' top bits.
LOCKSTEP_HOST_DEVICE double scaled_k(Block block, size_t group, int level) {
  const auto six_bits = [&](size_t which) {
    const int first = byte_at(block + 4 + 4 * which + group % 4);
    return group < 4 ? first & 63
                     : field_at(block + 12, group % 4 + 4 * which, 4, 4) + 16 * (first >> 6);
  };
  return half_at(block) * six_bits(0) * level - half_at(block + 2) * six_bits(1);
}

// Scales, 256 nibbles.
LOCKSTEP_HOST_DEVICE double q4_k(Block block, size_t i) {
  return scaled_k(block, i / 32, field_at(block + 16, i, 4, 32));
}

// Scales, 256 fifth bits, 256 nibbles.
LOCKSTEP_HOST_DEVICE double q5_k(Block block, size_t i) {
  return scaled_k(block, i / 32,
                  16 * field_at(block + 16, i, 1, 32) + field_at(block + 48, i, 4, 32));
}

// 256 nibbles, 256 top pairs of bits, 16 signed scales, f16 scale.
LOCKSTEP_HOST_DEVICE double q6_k(Block block, size_t i) {
  const int level = field_at(block, i, 4, 64) + 16 * field_at(block + 128, i, 2, 32) - 32;
  return half_at(block + 208) * load_unaligned<int8_t>(block + 192 + i / 16) * level;
}

LOCKSTEP_HOST_DEVICE double value_at(WeightType type, Block block, size_t i) {
  switch (type) {
    case WeightType::F32: return f32(block, i);
    case WeightType::F16: return f16(block, i);
    case WeightType::BF16: return bf16(block, i);
    case WeightType::Q8_0: return q8_0(block, i);
    case WeightType::Q4_0: return q4_0(block, i);
    case WeightType::Q4_1: return q4_1(block, i);
    case WeightType::Q5_0: return q5_0(block, i);
    case WeightType::Q5_1: return q5_1(block, i);
    case WeightType::Q2_K: return q2_k(block, i);
    case WeightType::Q3_K: return q3_k(block, i);
    case WeightType::Q4_K: return q4_k(block, i);
    case WeightType::Q5_K: return q5_k(block, i);
    case WeightType::Q6_K: return q6_k(block, i);
    case WeightType::IQ4_NL: return iq4_nl(block, i);
    default: return 0;  // the types without kernels are in table_values.cpp
  }
}

}  // namespace lockstep::reference::blocks
