#include "reference/dequantize.hpp"

#include <array>
#include <bit>
#include <cmath>

namespace lockstep::reference {
namespace {

using Block = const std::byte*;

// Multiplying moves the exponent's bias from 15 to 127, and is right for subnormals too.
double half_at(Block at) {
  const uint32_t bits = load_unaligned<uint16_t>(at);
  const uint32_t size = (bits & 0x7FFF) << 13;
  const uint32_t infinite = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
  return std::bit_cast<float>((bits & 0x8000) << 16 | infinite | size) * 0x1p112F;
}

int byte_at(Block at) { return std::to_integer<int>(*at); }

// Field i of an array of `bits`-wide fields. They fill the lowest bits of `run` bytes, then the
// next bits of the same bytes, and when those are full the next `run` bytes.
int field_at(Block bytes, size_t i, size_t bits, size_t run) {
  const size_t per_run = run * 8 / bits;
  return byte_at(bytes + i / per_run * run + i % run) >> (i % per_run / run * bits) &
         ((1 << bits) - 1);
}

// Each of these gives value i of one block.

double f32(Block block, size_t /*i*/) { return load_unaligned<float>(block); }
double f16(Block block, size_t /*i*/) { return half_at(block); }
double bf16(Block block, size_t /*i*/) {
  return std::bit_cast<float>(uint32_t{load_unaligned<uint16_t>(block)} << 16);
}

// f16 scale, 32 signed bytes.
double q8_0(Block block, size_t i) {
  return half_at(block) * load_unaligned<int8_t>(block + 2 + i);
}

// f16 scale, 32 nibbles.
double q4_0(Block block, size_t i) { return half_at(block) * (field_at(block + 2, i, 4, 16) - 8); }

// f16 scale, f16 minimum, 32 nibbles.
double q4_1(Block block, size_t i) {
  return half_at(block) * field_at(block + 4, i, 4, 16) + half_at(block + 2);
}

// 32 fifth bits, 32 nibbles.
int five_bits(Block bits, size_t i) {
  return 16 * field_at(bits, i, 1, 1) + field_at(bits + 4, i, 4, 16);
}

double q5_0(Block block, size_t i) { return half_at(block) * (five_bits(block + 2, i) - 16); }
double q5_1(Block block, size_t i) {
  return half_at(block) * five_bits(block + 4, i) + half_at(block + 2);
}

// f16 scale, 32 nibbles that choose among uneven levels.
double iq4_nl(Block block, size_t i) {
  static constexpr std::array levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
  return half_at(block) * levels[static_cast<size_t>(field_at(block + 2, i, 4, 16))];
}

// A K-quant has 256 values in groups, each with a small scale that multiplies the block's f16 one.

// 16 bytes of (scale, minimum) nibbles, 256 2-bit values, f16 scale, f16 scale of the minimums.
double q2_k(Block block, size_t i) {
  const int group = byte_at(block + i / 16);
  return half_at(block + 80) * (group & 15) * field_at(block + 16, i, 2, 32) -
         half_at(block + 82) * (group >> 4);
}

// 256 third bits, 256 2-bit values, the low nibbles and then the top bits of 16 scales, f16 scale.
double q3_k(Block block, size_t i) {
  const int scale =
      field_at(block + 96, i / 16, 4, 8) + 16 * field_at(block + 104, i / 16, 2, 4) - 32;
  return half_at(block + 108) * scale *
         (field_at(block + 32, i, 2, 32) + 4 * field_at(block, i, 1, 32) - 4);
}

// f16 scale, f16 scale of the minimums, then eight 6-bit scales and minimums in 12 bytes: four of
// each in the low bits of a byte, and the others split between a nibble and those bytes' top bits.
double scaled_k(Block block, size_t group, int level) {
  const auto six_bits = [&](size_t which) {
    const int first = byte_at(block + 4 + 4 * which + group % 4);
    return group < 4 ? first & 63
                     : field_at(block + 12, group % 4 + 4 * which, 4, 4) + 16 * (first >> 6);
  };
  return half_at(block) * six_bits(0) * level - half_at(block + 2) * six_bits(1);
}

// Scales, 256 nibbles.
double q4_k(Block block, size_t i) {
  return scaled_k(block, i / 32, field_at(block + 16, i, 4, 32));
}

// Scales, 256 fifth bits, 256 nibbles.
double q5_k(Block block, size_t i) {
  return scaled_k(block, i / 32,
                  16 * field_at(block + 16, i, 1, 32) + field_at(block + 48, i, 4, 32));
}

// 256 nibbles, 256 top pairs of bits, 16 signed scales, f16 scale.
double q6_k(Block block, size_t i) {
  const int level = field_at(block, i, 4, 64) + 16 * field_at(block + 128, i, 2, 32) - 32;
  return half_at(block + 208) * load_unaligned<int8_t>(block + 192 + i / 16) * level;
}

// With constant sizes and a block of its own, the compiler can work out each scale just once.
template <WeightType Type, double (*ValueOf)(Block, size_t)>
[[gnu::flatten]] Matrix decode(const Weight& weight, RowRange rows) {
  constexpr size_t values = info(Type).block_values;
  Matrix out(rows, weight.cols);
  const Block first = weight.row(rows.begin).data();
  double* next = out.values.data();
  for (size_t index = 0, count = out.values.size() / values; index < count; ++index) {
    const auto block = load_unaligned<std::array<std::byte, info(Type).block_bytes>>(
        first + index * info(Type).block_bytes);
#pragma GCC unroll 256
    for (size_t i = 0; i < values; ++i) next[index * values + i] = ValueOf(block.data(), i);
  }
  return out;
}

}  // namespace

double f16_value(uint16_t bits) { return half_at(std::as_bytes(std::span(&bits, 1)).data()); }

Matrix dequantize(const Weight& weight, RowRange rows) {
  using enum WeightType;
  switch (weight.type) {
    case F32: return decode<F32, f32>(weight, rows);
    case F16: return decode<F16, f16>(weight, rows);
    case BF16: return decode<BF16, bf16>(weight, rows);
    case Q8_0: return decode<Q8_0, q8_0>(weight, rows);
    case Q4_0: return decode<Q4_0, q4_0>(weight, rows);
    case Q4_1: return decode<Q4_1, q4_1>(weight, rows);
    case Q5_0: return decode<Q5_0, q5_0>(weight, rows);
    case Q5_1: return decode<Q5_1, q5_1>(weight, rows);
    case Q2_K: return decode<Q2_K, q2_k>(weight, rows);
    case Q3_K: return decode<Q3_K, q3_k>(weight, rows);
    case Q4_K: return decode<Q4_K, q4_k>(weight, rows);
    case Q5_K: return decode<Q5_K, q5_k>(weight, rows);
    case Q6_K: return decode<Q6_K, q6_k>(weight, rows);
    case IQ4_NL: return decode<IQ4_NL, iq4_nl>(weight, rows);
  }
  return {};
}

std::vector<double> dequantize_row(const Weight& weight, size_t row) {
  return dequantize(weight, {row, row + 1}).values;
}

}  // namespace lockstep::reference
