#include "reference/dequantize.hpp"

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

// Value i of `run` bytes whose low nibbles come first and whose high nibbles follow.
int nibble_at(Block bytes, size_t i, size_t run) {
  return byte_at(bytes + i % run) >> (i / run * 4) & 15;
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
double q4_0(Block block, size_t i) { return half_at(block) * (nibble_at(block + 2, i, 16) - 8); }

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

Matrix dequantize(const Weight& weight, RowRange rows) {
  switch (weight.type) {
    case WeightType::F32: return decode<f32>(weight, rows);
    case WeightType::F16: return decode<f16>(weight, rows);
    case WeightType::BF16: return decode<bf16>(weight, rows);
    case WeightType::Q8_0: return decode<q8_0>(weight, rows);
    case WeightType::Q4_0: return decode<q4_0>(weight, rows);
  }
  return {};
}

std::vector<double> dequantize_row(const Weight& weight, size_t row) {
  return dequantize(weight, {row, row + 1}).values;
}

}  // namespace lockstep::reference
