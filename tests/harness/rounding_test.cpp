#include <gtest/gtest.h>

#include <numeric>

#include "base/named.hpp"
#include "harness/replay/op_replay.hpp"
#include "tests/support/fixtures.hpp"

// Engines that take a rounding step in another, equally correct way than replay does.
namespace lockstep {
namespace {

using namespace fixtures;

double worst_ratio(const OpReplay& op, Matrix actual, double gain = 1) {
  for (double& value : actual.values) value *= gain;
  const Replayed replayed = op.nearest(actual, actual.cols);
  return compare_elements(replayed.values.exact.values, actual.values, replayed.noise.values)
             .ratio /
         noise_limit;
}

TEST(Rounding, TiesMayFallEitherWay) {
  constexpr size_t width = 64;
  Random random({1});
  const OwnedWeight weight(normal_values(random, 40 * width), width);
  Floats x = normal_values(random, 2 * width, 30);
  for (size_t block = 0; block < x.size(); block += 32) x[block] = 127;
  x[1] = 2.5;  // rounds to 3 in ggml's plain code, and to 2 in its AVX code
  x[2] = -40.5;
  Floats to_even = x;
  for (float& value : to_even) value = std::nearbyint(value);

  const reference::Node node{{SiteKind::QProj, 0}, reference::Linear{*weight}, {}, {}};
  const Timeline timeline = timeline_of(2);
  const Matrix rounded = matrix_of(to_even, width);
  const Matrix actual = reference::evaluate(node.op, {timeline, {0, 2}, {&rounded}});
  const Ensemble input{matrix_of(x, width), {}};
  const Numerics numerics{Precision::Q8};
  const OpReplay op{node, timeline, {&input}, numerics, {}, {}};
  EXPECT_LT(worst_ratio(op, actual), 1);
  EXPECT_GT(worst_ratio(op, actual, 1.0001), 1);  // in the row without ties
}

// The last of 2,048 single-row steps, summed key by key in f16 as ggml's flash attention does.
void test_f16_value_sum(float key_spread, float value_mean, float value_spread) {
  constexpr size_t keys = 2048;
  constexpr size_t d = 64;
  const auto half = [](float value) { return round_to(Precision::F16, value); };
  Random random({2});
  const Floats q = normal_values(random, d, 1, Precision::F16);
  const Floats k = normal_values(random, keys * d, key_spread, Precision::F16);
  Floats v = normal_values(random, keys * d, value_spread);
  for (size_t i = 0; i < v.size(); ++i)
    v[i] = half(v[i] + value_mean * (1 + static_cast<float>(i % d) / d));

  Floats y(d);
  float highest = -INFINITY;
  float total = 0;
  for (size_t key = 0; key < keys; ++key) {
    const float score = std::inner_product(q.begin(), q.end(), &k[key * d], 0.0F) / 8;
    const float rescale = std::exp(highest - std::max(highest, score));
    highest = std::max(highest, score);
    const float weight = std::exp(score - highest);
    for (size_t i = 0; i < d; ++i) y[i] = half(half(y[i] * rescale) + weight * v[key * d + i]);
    total = total * rescale + weight;
  }
  for (float& value : y) value /= total;

  Timeline timeline;
  for (size_t key = 0; key < keys; ++key) timeline.append_step(std::array<Token, 1>{});
  const reference::Node node{
      {SiteKind::AttnContext, 0}, reference::Attention{{1, 1, d, 0.125}}, {}, {}};
  const std::array inputs = {Ensemble{matrix_of(q, d, keys - 1), {}}, Ensemble{matrix_of(k, d), {}},
                             Ensemble{matrix_of(v, d), {}}};
  Numerics numerics = find_named(profiles(), "llama.cpp")->numerics;
  const OpReplay op{node, timeline, {&inputs[0], &inputs[1], &inputs[2]}, numerics, {}, {}};
  const Matrix actual = matrix_of(y, d, keys - 1);
  EXPECT_LT(worst_ratio(op, actual), 0.8);
  numerics.f16_value_sum = false;
  EXPECT_GT(worst_ratio(op, actual), 1);
}

TEST(Rounding, F16SumOfSharpAttention) { test_f16_value_sum(2, 1, 1); }
TEST(Rounding, F16SumOfFlatAttention) { test_f16_value_sum(0.01F, 0, 1); }
TEST(Rounding, F16SumOfOneRepeatedValue) { test_f16_value_sum(0.01F, 1, 0); }

// The last row of one head of 32 columns, as llama.cpp would be held to it.
double ratio_of_last_row(const Floats& q, const Floats& k, const Floats& v, const Matrix& actual,
                         WeightType cache) {
  Timeline timeline;
  for (size_t key = 0; key < k.size() / 32; ++key) timeline.append_step(std::array<Token, 1>{});
  const reference::Node node{
      {SiteKind::AttnContext, 0}, reference::Attention{{1, 1, 32, 1}}, {}, {}};
  const std::array inputs = {Ensemble{matrix_of(q, 32, actual.rows.begin), {}},
                             Ensemble{matrix_of(k, 32), {}}, Ensemble{matrix_of(v, 32), {}}};
  Numerics numerics = find_named(profiles(), "llama.cpp")->numerics;
  numerics.cache.type = cache;
  return worst_ratio({node, timeline, {&inputs[0], &inputs[1], &inputs[2]}, numerics, {}, {}},
                     actual);
}

// Behind a sink, every addend of one sign is lost, and every one of the other is kept.
TEST(Rounding, SwampedAddendsDoNotCancelAgainstTheRest) {
  constexpr size_t keys = 1801;
  Floats q(32);
  q[0] = 1;
  Floats k(keys * 32);
  Floats v(keys * 32, 1);
  float sum = 1;
  float total = 1;
  for (size_t key = 1; key < keys; ++key) {
    const bool is_kept = key % 6 == 0;
    k[key * 32] = is_kept ? -7 : -9.25;
    std::fill_n(&v[key * 32], 32, is_kept ? -1 : 1);
    sum = round_to(Precision::F16, sum + std::exp(k[key * 32]) * v[key * 32]);
    total += std::exp(k[key * 32]);
  }
  EXPECT_LT(
      ratio_of_last_row(q, k, v, matrix_of(Floats(32, sum / total), 32, keys - 1), WeightType::F16),
      0.8);
}

// Two tokens take turns. Their keys and values are exact in 8 bits, and Q's tie rounds to even.
TEST(Rounding, ATieInQMovesRepeatedTokensAlike) {
  constexpr size_t keys = 1024;
  constexpr float step = 1.0F / 128;
  Floats q(32);
  q[0] = 127 * step;
  q[1] = 2.5F * step;
  Floats k(keys * 32);
  Floats v(keys * 32);
  for (size_t key = 0; key < keys; ++key) {
    k[key * 32 + 1] = (key % 2 == 0 ? 127 : -127) * step;
    std::fill_n(&v[key * 32], 32, k[key * 32 + 1]);
  }
  const float y = 127 * step * std::tanh(2 * step * 127 * step);
  EXPECT_LT(ratio_of_last_row(q, k, v, matrix_of(Floats(32, y), 32, keys - 1), WeightType::Q8_0),
            0.8);
}

}  // namespace
}  // namespace lockstep
