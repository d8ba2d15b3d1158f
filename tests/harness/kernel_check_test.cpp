#include <gtest/gtest.h>

#include "lockstep/kernel.hpp"
#include "tests/support/fixtures.hpp"

// The installed checker, against kernels written as its users would.
namespace lockstep::testing {
namespace {

using fixtures::normal_values;
using Values = std::vector<float>;

void expect_sharp(const Op& op, Values output, const Numerics& numerics = {}) {
  const Result right = check(op, output, numerics);
  EXPECT_TRUE(right.agrees) << right.message;
  for (const float factor : {-1.0F, 0.0F, 1.001F, NAN, INFINITY}) {
    Values wrong = output;
    *std::ranges::max_element(wrong) *= factor;
    EXPECT_FALSE(check(op, wrong, numerics).agrees) << factor;
  }
  output.pop_back();
  EXPECT_FALSE(check(op, output, numerics).agrees);
  EXPECT_FALSE(check(op, {}, numerics).agrees);
}

TEST(KernelCheck, Linear) {
  Random random{1};
  const Values x = normal_values(random, 3 * 64);
  const Values bias = normal_values(random, 5);
  const Values weights = normal_values(random, 5 * 64, 1, Precision::Bf16);
  const fixtures::OwnedWeight stored(weights, 64, WeightType::BF16);
  Values out(3 * 5);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] =
        std::inner_product(&x[i / 5 * 64], &x[i / 5 * 64] + 64, &weights[i % 5 * 64], bias[i % 5]);
  const Linear op{x, 64, (*stored).bytes(), "bf16", bias};
  expect_sharp(op, out);

  for (float& value : out) value = round_to(Precision::Bf16, value);
  EXPECT_FALSE(check(op, out).agrees);
  EXPECT_TRUE(check(op, out, {"bf16"}).agrees);
}

TEST(KernelCheck, RopeTellsThePairingsApart) {
  const Values x = {1, 2, 3, 4};
  const std::vector<int32_t> positions = {3};
  const auto turned = [](float a, float b, float angle, bool second) {
    return second ? a * std::sin(angle) + b * std::cos(angle)
                  : a * std::cos(angle) - b * std::sin(angle);
  };
  const Values out = {turned(1, 2, 3, false), turned(1, 2, 3, true), turned(3, 4, 0.3F, false),
                      turned(3, 4, 0.3F, true)};
  expect_sharp(Rope{x, positions, 4, 100, true}, out);
  EXPECT_FALSE(check(Rope{x, positions, 4, 100}, out).agrees);
}

TEST(KernelCheck, AttentionTakesQueriesAsTheLastRows) {
  const Values q = {0, 0};
  const Values k = {5, 6, 7};
  const Values v = {1, 2, 6};
  expect_sharp(Attention{q, k, v, 1, 1, 1}, {1.5, 3});
  expect_sharp(Attention{q, k, v, 2, 1, 1, 0, 0, 2}, {4, 4});
  EXPECT_EQ(check(Attention{q, k, v, 2, 1, 1}, Values{3, 4}).message.substr(0, 39),
            "has 4 for 3 at row 0, head 1, column 0:");
}

TEST(KernelCheck, ElementwiseOps) {
  const Values a = {1, -2};
  const Values b = {3, 0.5};
  expect_sharp(Add{a, b}, {4, -1.5});
  expect_sharp(GatedActivation{a, b}, {3 / (1 + std::exp(-1.0F)), -1 / (1 + std::exp(2.0F))});
}

TEST(KernelCheck, LimitsThatWouldPassZerosAreNoAgreement) {
  const Values a = {1000, 2000};
  const Values b = {-999, -1999};
  EXPECT_TRUE(check(Add{a, b}, Values{1, 1}).agrees);
  EXPECT_FALSE(check(Add{a, b}, Values{1, 1}, {"bf16"}).agrees);
}

TEST(KernelCheck, InputsThatDoNotFitAreAnError) {
  const Values three = {1, 2, 3};
  const Values two = {1, 2};
  for (const Op& op : std::vector<Op>{Add{}, Add{three, two}, RmsNorm{three, two}, Rope{two, {}, 2},
                                      Attention{three, two, two, 1, 1, 1}, Attention{},
                                      Linear{two, 2, std::as_bytes(std::span(three))},
                                      Linear{two, 2, std::as_bytes(std::span(two)), "q4_0"}})
    EXPECT_THROW(check(op, three), std::runtime_error) << op.index();
  EXPECT_THROW(check(Add{two, two}, two, {"fp32"}), std::runtime_error);
}

}  // namespace
}  // namespace lockstep::testing
