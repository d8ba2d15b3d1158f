#include "model/precision.hpp"

#include <bit>
#include <cmath>

#include "base/named.hpp"

namespace lockstep {
namespace {

constexpr float smallest_normal_f16 = 0x1p-14F;
constexpr float f16_overflow = 65520;

float drop_bits(float value, int count) {
  if (std::isnan(value)) return value;
  auto bits = std::bit_cast<uint32_t>(value);
  bits += (1U << (count - 1)) - 1 + (bits >> count & 1);
  return std::bit_cast<float>(bits >> count << count);
}

float round_to_f16(float value) {
  if (std::abs(value) >= f16_overflow) return std::copysign(INFINITY, value);
  if (std::abs(value) < smallest_normal_f16) return std::nearbyint(value * 0x1p24F) * 0x1p-24F;
  return drop_bits(value, 13);
}

}  // namespace

Precision parse_precision(std::string_view name) {
  return require_named(precisions, name, "precision").precision;
}

float round_to(Precision precision, float value) {
  switch (precision) {
    case Precision::Tf32: return drop_bits(value, 13);
    case Precision::F16: return round_to_f16(value);
    case Precision::Bf16: return drop_bits(value, 16);
    default: return value;
  }
}

uint16_t to_f16_bits(float value) {
  const float size = std::abs(round_to_f16(value));
  uint32_t bits = (std::bit_cast<uint32_t>(size) >> 13) - ((127 - 15) << 10);
  if (size < smallest_normal_f16) bits = static_cast<uint32_t>(size * 0x1p24F);
  if (!std::isfinite(size)) bits = std::isnan(size) ? 0x7E00 : 0x7C00;
  return static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

uint16_t to_bf16_bits(float value) {
  if (std::isnan(value)) return 0x7FC0;
  return static_cast<uint16_t>(std::bit_cast<uint32_t>(drop_bits(value, 16)) >> 16);
}

}  // namespace lockstep
