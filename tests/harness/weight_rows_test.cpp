#include "harness/products/weight_rows.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

TEST(WeightRows, EverySixteenBitValueIsWhatTheCodecGives) {
  constexpr size_t side = 256;
  std::vector<uint16_t> bits(side * side);
  std::iota(bits.begin(), bits.end(), 0);
  for (const WeightType type : {WeightType::F16, WeightType::BF16}) {
    const reference::CodedWeight weight(
        Weight{type, side, side, std::as_bytes(std::span(bits)).data()});
    size_t next = 0;
    for_each_row(weight, {0, weight.rows}, [&](size_t row, auto values) {
      EXPECT_EQ(row, next++);
      EXPECT_TRUE(std::ranges::equal(values, weight.row(row), [](double quick, double exact) {
        return quick == exact || (std::isnan(quick) && std::isnan(exact));
      })) << row;
    });
    EXPECT_EQ(next, weight.rows);
  }
}

}  // namespace
}  // namespace lockstep
