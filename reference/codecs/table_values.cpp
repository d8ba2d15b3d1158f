#include "reference/codecs/table_values.hpp"

#include <bit>

#include "base/error.hpp"
#include "reference/codecs/block_values.hpp"
#include "reference/codecs/codebooks.hpp"
#include "reference/codecs/small_floats.hpp"

namespace lockstep::reference::blocks {
namespace {

int pair_at(Block at) { return load_unaligned<uint16_t>(at); }

// Seven bits give eight signs, of which an even number are negative.
int even_sign(uint32_t bits, size_t i) {
  const bool is_negative =
      i % 8 < 7 ? (bits >> i % 8 & 1) != 0 : std::popcount(bits & 127) % 2 != 0;
  return is_negative ? -1 : 1;
}

int plain_sign(Block bits, size_t i) { return 1 - 2 * field_at(bits, i, 1, 1); }

// For 32 values, a word holds four times seven sign bits and then a scale.
double signed_scale(Block word, size_t i) {
  const auto bits = load_unaligned<uint32_t>(word);
  return (2 * (bits >> 28) + 1.0) * even_sign(bits >> (i % 32 / 8 * 7), i);
}

// Each of these gives value i of one block.

// f16 scale, the top bits and then the low nibbles of 8 scales, 256 nibbles.
double iq4_xs(Block block, size_t i) {
  const int scale = 16 * field_at(block + 2, i / 32, 2, 1) + field_at(block + 4, i / 32, 4, 1) - 32;
  return half_at(block) * scale * uneven_level(field_at(block + 8, i, 4, 16));
}

// f16 scale, 64 entries, their ninth bits, 256 signs, 8 scales.
double iq3_s(Block block, size_t i) {
  const int entry = byte_at(block + 2 + i / 4) + 256 * field_at(block + 66, i / 4, 1, 1);
  return half_at(block) * (2 * field_at(block + 106, i / 32, 4, 1) + 1) *
         iq3_s_points.at(entry, i) * plain_sign(block + 74, i);
}

// f16 scale, 64 entries, 8 words of signs and a scale.
double iq3_xxs(Block block, size_t i) {
  return half_at(block) / 4 * signed_scale(block + 66 + i / 32 * 4, i) *
         iq3_xxs_points.at(byte_at(block + 2 + i / 4), i);
}

// f16 scale, 32 entries, 256 signs, two more bits for each entry, 16 scales.
double iq2_s(Block block, size_t i) {
  const int entry = byte_at(block + 2 + i / 8) + 256 * field_at(block + 66, i / 8, 2, 1);
  return half_at(block) / 8 * (2 * field_at(block + 74, i / 16, 4, 1) + 1) *
         iq2_s_points.at(entry, i) * plain_sign(block + 34, i);
}

// f16 scale, 32 times a 9-bit entry and seven sign bits, 16 scales.
double iq2_xs(Block block, size_t i) {
  const int both = pair_at(block + 2 + i / 8 * 2);
  return half_at(block) / 8 * (2 * field_at(block + 66, i / 16, 4, 1) + 1) *
         iq2_xs_points.at(both & 511, i) * even_sign(static_cast<uint32_t>(both) >> 9, i);
}

// f16 scale, then 8 times four entries and a word of signs and a scale.
double iq2_xxs(Block block, size_t i) {
  Block group = block + 2 + i / 32 * 8;
  return half_at(block) / 8 * signed_scale(group + 4, i) *
         iq2_xxs_points.at(byte_at(group + i % 32 / 8), i);
}

// The IQ1 types move their three levels by an eighth, up or down.
double moved_level(int entry, size_t i, bool is_down) {
  return iq1_points.at(entry, i) + (is_down ? -0.125 : 0.125);
}

// 32 entries, a nibble for each with three more bits and the move, then 4 times four 3-bit scales
// and a quarter of the f16 scale.
double iq1_m(Block block, size_t i) {
  uint16_t scale = 0;
  for (size_t part = 0; part < 4; ++part)
    scale |= static_cast<uint16_t>(pair_at(block + 48 + 2 * part) >> 12 << 4 * part);
  const int own = pair_at(block + 48 + i / 64 * 2) >> (i % 64 / 16 * 3) & 7;
  const int nibble = field_at(block + 32, i / 8, 4, 1);
  return half_at(std::as_bytes(std::span(&scale, 1)).data()) * (2 * own + 1) *
         moved_level(byte_at(block + i / 8) + 256 * (nibble & 7), i, nibble >= 8);
}

// f16 scale, 32 entries, then 8 times three more bits for each of four, a scale and the move.
double iq1_s(Block block, size_t i) {
  const int group = pair_at(block + 34 + i / 32 * 2);
  const int entry = byte_at(block + 2 + i / 8) + 256 * (group >> (i % 32 / 8 * 3) & 7);
  return half_at(block) * (2 * (group >> 12 & 7) + 1) * moved_level(entry, i, group >> 15 != 0);
}

// 256 2-bit values, f16 scale.
double tq2_0(Block block, size_t i) {
  return half_at(block + 64) * (field_at(block, i, 2, 32) - 1);
}

// Runs of 32, 16 and 4 bytes, f16 scale. A byte is a fraction, with a value in each base-3 digit.
double tq1_0(Block block, size_t i) {
  constexpr std::array powers{1, 3, 9, 27, 81};
  const size_t start = i < 160 ? 0 : i < 240 ? 32 : 48;
  const size_t run = i < 160 ? 32 : i < 240 ? 16 : 4;
  const size_t within = i - 5 * start;
  const int rest = byte_at(block + start + within % run) * powers[within / run] & 255;
  return half_at(block + 52) * ((rest * 3 >> 8) - 1);
}

double fp4_at(Block nibbles, size_t i, size_t run) {
  static constexpr std::array sizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const auto code = static_cast<size_t>(field_at(nibbles, i, 4, run));
  return code < 8 ? sizes[code] : -sizes[code - 8];
}

// An exponent, 32 4-bit floats.
double mxfp4(Block block, size_t i) {
  return e8m0_value(static_cast<unsigned>(*block)) * fp4_at(block + 1, i, 16);
}

// Four 8-bit scales without a sign, of which NaN counts as 0, and 64 4-bit floats.
double nvfp4(Block block, size_t i) {
  const auto code = static_cast<unsigned>(block[i / 16]);
  constexpr SmallFloat without_nan{4, 3, 0x1p-6, 480};
  return code == 127 ? 0 : without_nan.value_of(code & 127) * fp4_at(block + 4, i, 8);
}

// f16 scale, 64 2-bit values in order.
double q2_0(Block block, size_t i) { return half_at(block) * (field_at(block + 2, i, 2, 1) - 1); }

// f16 scale, 128 signs in order.
double q1_0(Block block, size_t i) {
  return half_at(block) * (2 * field_at(block + 2, i, 1, 1) - 1);
}

double fp8(Block block, size_t /*i*/) { return e4m3.value_of(static_cast<unsigned>(*block)); }

template <double (*ValueAt)(Block, size_t)>
Matrix decode_with(const Weight& weight, RowRange rows) {
  const WeightTypeInfo& type = info(weight.type);
  Matrix out(rows, weight.cols);
  Block block = weight.row(rows.begin).data();
  for (size_t first = 0; first < out.values.size(); first += type.block_values) {
    for (size_t i = 0; i < type.block_values; ++i) out.values[first + i] = ValueAt(block, i);
    block += type.block_bytes;
  }
  return out;
}

}  // namespace

Matrix decode_by_table(const Weight& weight, RowRange rows) {
  switch (weight.type) {
    case WeightType::IQ4_XS: return decode_with<iq4_xs>(weight, rows);
    case WeightType::IQ3_S: return decode_with<iq3_s>(weight, rows);
    case WeightType::IQ3_XXS: return decode_with<iq3_xxs>(weight, rows);
    case WeightType::IQ2_S: return decode_with<iq2_s>(weight, rows);
    case WeightType::IQ2_XS: return decode_with<iq2_xs>(weight, rows);
    case WeightType::IQ2_XXS: return decode_with<iq2_xxs>(weight, rows);
    case WeightType::IQ1_M: return decode_with<iq1_m>(weight, rows);
    case WeightType::IQ1_S: return decode_with<iq1_s>(weight, rows);
    case WeightType::TQ2_0: return decode_with<tq2_0>(weight, rows);
    case WeightType::TQ1_0: return decode_with<tq1_0>(weight, rows);
    case WeightType::MXFP4: return decode_with<mxfp4>(weight, rows);
    case WeightType::NVFP4: return decode_with<nvfp4>(weight, rows);
    case WeightType::Q2_0: return decode_with<q2_0>(weight, rows);
    case WeightType::Q1_0: return decode_with<q1_0>(weight, rows);
    case WeightType::FP8: return decode_with<fp8>(weight, rows);
    default: throw Error("{} is no type of weights", info(weight.type).name);
  }
}

}  // namespace lockstep::reference::blocks
