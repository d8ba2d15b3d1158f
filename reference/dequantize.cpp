#include "reference/dequantize.hpp"

#include <array>
#include <bit>
#include <cmath>

namespace lockstep::reference {
namespace {

using Block = const std::byte*;

double half_value(int bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const double sign = bits >> 15 == 0 ? 1 : -1;
  if (exponent == 31) return fraction == 0 ? sign * INFINITY : NAN;
  if (exponent == 0) return sign * std::ldexp(fraction, -24);
  return sign * std::ldexp(1024 + fraction, exponent - 25);
}

double half_at(Block at) {
  static const std::vector<double> values = [] {
    std::vector<double> all;
    for (int bits = 0; bits <= UINT16_MAX; ++bits) all.push_back(half_value(bits));
    return all;
  }();
  return values[load_unaligned<uint16_t>(at)];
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

template <double (*ValueOf)(Block, size_t)>
Matrix decode(const Weight& weight, RowRange rows) {
  const WeightTypeInfo& type = info(weight.type);
  Matrix out(rows, weight.cols);
  Block block = weight.row(rows.begin).data();
  for (size_t at = 0; at < out.values.size(); at += type.block_values, block += type.block_bytes) {
    for (size_t i = 0; i < type.block_values; ++i) out.values[at + i] = ValueOf(block, i);
  }
  return out;
}

}  // namespace

double f16_value(uint16_t bits) { return half_at(std::as_bytes(std::span(&bits, 1)).data()); }

Matrix dequantize(const Weight& weight, RowRange rows) {
  switch (weight.type) {
    case WeightType::F32: return decode<f32>(weight, rows);
    case WeightType::F16: return decode<f16>(weight, rows);
    case WeightType::BF16: return decode<bf16>(weight, rows);
    case WeightType::Q8_0: return decode<q8_0>(weight, rows);
    case WeightType::Q4_0: return decode<q4_0>(weight, rows);
    case WeightType::Q4_1: return decode<q4_1>(weight, rows);
    case WeightType::Q5_0: return decode<q5_0>(weight, rows);
    case WeightType::Q5_1: return decode<q5_1>(weight, rows);
    case WeightType::Q2_K: return decode<q2_k>(weight, rows);
    case WeightType::Q3_K: return decode<q3_k>(weight, rows);
    case WeightType::Q4_K: return decode<q4_k>(weight, rows);
    case WeightType::Q5_K: return decode<q5_k>(weight, rows);
    case WeightType::Q6_K: return decode<q6_k>(weight, rows);
    case WeightType::IQ4_NL: return decode<iq4_nl>(weight, rows);
  }
  return {};
}

std::vector<double> dequantize_row(const Weight& weight, size_t row) {
  return dequantize(weight, {row, row + 1}).values;
}

}  // namespace lockstep::reference
