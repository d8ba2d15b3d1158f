#include "model/precision.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "reference/codecs/dequantize.hpp"

namespace lockstep {
namespace {

float value_of(WeightType type, uint16_t bits) {
  const Weight one{type, 1, 1, std::as_bytes(std::span(&bits, 1)).data()};
  return static_cast<float>(reference::dequantize_row(one, 0)[0]);
}

void expect_nearest_even(WeightType type, uint16_t infinity, uint16_t (*encode)(float)) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const auto next = static_cast<uint16_t>(bits + 1);
    const float low = value_of(type, bits);
    const float tie = low + (value_of(type, next) - low) / 2;
    ASSERT_EQ(encode(low), bits);
    ASSERT_EQ(encode(-low), bits | 0x8000);
    ASSERT_EQ(encode(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(encode(std::nextafter(tie, INFINITY)), next);
    ASSERT_EQ(encode(tie), bits % 2 == 0 ? bits : next);
  }
}

TEST(Precision, EveryF16RoundsToNearestEven) {
  expect_nearest_even(WeightType::F16, 0x7C00, to_f16_bits);
}
TEST(Precision, EveryBf16RoundsToNearestEven) {
  expect_nearest_even(WeightType::BF16, 0x7F80, to_bf16_bits);
}

TEST(Precision, OverflowAndNan) {
  EXPECT_EQ(round_to(Precision::F16, 65519), 65504);
  EXPECT_EQ(round_to(Precision::F16, -65520), -INFINITY);
  for (const PrecisionInfo& type : precisions)
    EXPECT_TRUE(std::isnan(round_to(type.precision, NAN)));
}

}  // namespace
}  // namespace lockstep
