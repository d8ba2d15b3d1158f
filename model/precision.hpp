#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace lockstep {

// Q8 is f32 with the inputs of products rounded to 8-bit blocks.
enum class Precision { F64, F32, Tf32, F16, Bf16, Q8 };

struct PrecisionInfo {
  Precision precision;
  std::string_view name;
  double roundoff;  // half the spacing of the numbers just above 1
};

inline constexpr auto precisions = std::to_array<PrecisionInfo>({
    {Precision::F64, "f64", 0x1p-53},
    {Precision::F32, "f32", 0x1p-24},
    {Precision::Tf32, "tf32", 0x1p-11},
    {Precision::F16, "f16", 0x1p-11},
    {Precision::Bf16, "bf16", 0x1p-8},
    {Precision::Q8, "q8", 0x1p-24},
});

constexpr const PrecisionInfo& info(Precision precision) {
  return precisions[static_cast<size_t>(precision)];
}

Precision parse_precision(std::string_view name);

// To nearest, ties to even.
float round_to(Precision precision, float value);
uint16_t to_f16_bits(float value);
uint16_t to_bf16_bits(float value);

}  // namespace lockstep
