#include "harness/numerics/noise.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "reference/ops/rope_frequencies.hpp"
#include "tests/support/fixtures.hpp"

// Correct computations that round badly. None may raise an alarm, and beside each a small fault
// must still be seen.
namespace lockstep {
namespace {

using namespace fixtures;
using enum Precision;

struct Case {
  reference::Op op;
  std::vector<Matrix> inputs;
  Floats output;
  Timeline timeline = {};

  double score_with(const Numerics& numerics, float gain = 1) const {
    reference::Call call{timeline, inputs[0].rows, {}, {2, &openblas_products}};
    for (const Matrix& input : inputs) call.inputs.push_back(&input);
    Floats scaled = output;
    for (float& value : scaled) value *= gain;
    return score(op, call, scaled, numerics);
  }

  void expect_clean_but_sees(const Numerics& numerics, float faulty_gain) const {
    const double clean = score_with(numerics);
    ::testing::Test::RecordProperty("score", std::to_string(clean));
    EXPECT_LT(clean, 4);
    EXPECT_GT(score_with(numerics, faulty_gain), noise_limit);
  }
};

void test_sequential_norm(float outlier, float faulty_gain) {
  constexpr size_t width = 8192;
  Random random({1});
  const Floats gains = normal_values(random, width);
  Floats x = normal_values(random, 64 * width);
  Floats y(x.size());
  for (size_t start = 0; start < x.size(); start += width) {
    for (const size_t channel : {3, 70, 1400}) x[start + channel] *= outlier;
    float squares = 0;
    for (size_t i = 0; i < width; ++i) squares += x[start + i] * x[start + i];
    const float scale = 1 / std::sqrt(squares / width + 1e-5F);
    for (size_t i = 0; i < width; ++i) y[start + i] = gains[i] * (scale * x[start + i]);
  }
  const OwnedWeight gain(gains, width);
  Case{reference::RmsNorm{*gain, 1e-5F}, {matrix_of(x, width)}, y}.expect_clean_but_sees(
      {}, faulty_gain);
}

TEST(Noise, SequentialNorm) { test_sequential_norm(1, 1.0001F); }
TEST(Noise, SequentialNormWithHugeChannels) { test_sequential_norm(4000, 1.001F); }

// The last row of one head over 32k keys, rounded after each op, with sums taken key by key.
Case long_attention(Precision type, float sink_score, float value_mean, bool flushes = false) {
  constexpr size_t keys = 32768;
  constexpr size_t d = 64;
  const auto round = [&](float x) {
    return flushes && std::abs(x) < 0x1p-14F ? 0 : round_to(type, x);
  };
  Random random({2});
  const Floats q = normal_values(random, d, 1, type);
  Floats k = normal_values(random, keys * d, 1, type);
  Floats v = normal_values(random, keys * d);
  for (size_t i = 0; i < v.size(); ++i)
    v[i] = round(i < d && sink_score > 0 ? v[i] / 100 : v[i] + value_mean);
  for (size_t i = 0; i < d; ++i) k[i] = round(q[i] * sink_score / 8);

  Floats p(keys);
  for (size_t j = 0; j < keys; ++j) {
    for (size_t i = 0; i < d; ++i) p[j] += q[i] * k[j * d + i];
    p[j] = round(round(p[j]) / 8);
  }
  const float highest = std::ranges::max(p);
  float total = 0;
  for (float& weight : p) total += weight = std::exp(weight - highest);
  Floats y(d);
  for (size_t j = 0; j < keys; ++j) {
    for (size_t i = 0; i < d; ++i) y[i] += round(p[j] / total) * v[j * d + i];
  }
  for (float& value : y) value = round(value);
  return {reference::Attention{{1, 1, d, 0.125}},
          {matrix_of(q, d, keys - 1), matrix_of(k, d), matrix_of(v, d)},
          y,
          timeline_of(keys)};
}

TEST(Noise, AttentionSinkInEagerBf16) {
  for (const float sink : {10.0F, 13.0F, 16.0F})
    long_attention(Bf16, sink, 1).expect_clean_but_sees({Bf16}, 2);
}

TEST(Noise, AttentionSinkInF16) {
  for (const float sink : {10.0F, 16.0F, 19.0F})
    long_attention(F16, sink, 1).expect_clean_but_sees({F16}, 1.5F);
}

TEST(Noise, SequentialAttentionInF32) {
  for (const float sink : {0.0F, 14.0F, 18.0F})
    long_attention(F32, sink, 1).expect_clean_but_sees({}, 1.01F);
}

TEST(Noise, AttentionThatFlushesToZero) {
  const Case flushed = long_attention(F16, 14, 1, true);
  EXPECT_LT(flushed.score_with({.precision = F16, .flush_to_zero = true}), 4);
  EXPECT_GT(flushed.score_with({F16}), noise_limit);
}

TEST(Noise, RopeWithF32AnglesAtFarPositions) {
  constexpr size_t d = 80;
  Random random({3});
  Timeline timeline;
  for (int32_t position = 131071; position >= 0; position -= 127)
    timeline.append({.position = position});
  const Floats x = normal_values(random, timeline.size() * d);
  Floats y(x.size());
  for (size_t row = 0; row < timeline.size(); ++row) {
    for (size_t pair = 0; pair < d / 2; ++pair) {
      const float frequency = 1 / std::pow(10000.0F, static_cast<float>(2 * pair) / d);
      const float angle = static_cast<float>(timeline[row].position) * frequency;
      const size_t a = row * d + pair;
      const size_t b = a + d / 2;
      y[a] = x[a] * std::cos(angle) - x[b] * std::sin(angle);
      y[b] = x[b] * std::cos(angle) + x[a] * std::sin(angle);
    }
  }
  const reference::Rope op{reference::rope_frequencies({}, d), d};
  Case{op, {matrix_of(x, d)}, y, timeline}.expect_clean_but_sees({}, 1.0001F);
}

// Gates from -100 to 100, most of them near 0.
template <typename Kernel>
Case activation(Activation kind, Precision type, const Kernel& kernel) {
  constexpr size_t count = 200'000;
  Random random({4});
  const Floats up = normal_values(random, count, 3, type);
  Floats gate(count);
  Floats y(count);
  for (size_t i = 0; i < count; ++i) {
    gate[i] = round_to(type, static_cast<float>(100 * std::pow(random.uniform(), 3)));
    y[i] = kernel(gate[i], up[i]);
  }
  return {reference::GatedActivation{kind}, {matrix_of(gate, 1000), matrix_of(up, 1000)}, y};
}

float silu(float x) { return x / (1 + std::exp(-x)); }
float tanh_gelu(float x) {
  return 0.5F * x * (1 + std::tanh(0.7978845608F * (x + 0.044715F * x * x * x)));
}

TEST(Noise, GeluThatCancelsAtNegativeInputs) {
  activation(Activation::Gelu, F32, [](float x, float up) {
    return x * 0.5F * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) * up;
  }).expect_clean_but_sees({}, 1.0001F);
  activation(Activation::GeluTanh, F32, [](float x, float up) {
    return tanh_gelu(x) * up;
  }).expect_clean_but_sees({}, 1.0001F);
}

TEST(Noise, SiluRoundedBeforeItMeetsUp) {
  for (const Precision type : {F32, F16, Bf16}) {
    activation(Activation::Silu, type, [&](float x, float up) {
      return round_to(type, round_to(type, silu(x)) * up);
    }).expect_clean_but_sees({type}, 1.05F);
  }
}

TEST(Noise, F16LookupTables) {
  for (const Activation kind : {Activation::Silu, Activation::GeluTanh}) {
    const Case table = activation(kind, F32, [&](float x, float up) {
      return round_to(F16, (kind == Activation::Silu ? silu : tanh_gelu)(round_to(F16, x))) * up;
    });
    table.expect_clean_but_sees({.f16_activation_table = true}, 1.01F);
    EXPECT_GT(table.score_with({}), noise_limit);
  }
}

TEST(Noise, F16FlushToZero) {
  const auto flush = [](float x) { return std::abs(x) < 0x1p-14F ? 0 : round_to(F16, x); };
  const Case flushed = activation(Activation::Silu, F16,
                                  [&](float x, float up) { return flush(flush(silu(x)) * up); });
  flushed.expect_clean_but_sees({.precision = F16, .flush_to_zero = true}, 1.01F);
  EXPECT_GT(flushed.score_with({F16}), noise_limit);
}

TEST(Noise, Bf16SplitInEightParts) {
  constexpr size_t width = 64;
  constexpr size_t side = 1024;
  Random random({5});
  const Floats x = normal_values(random, side * width, 1, Bf16);
  const Floats w = normal_values(random, side * width, 1, Bf16);
  Floats y(side * side);
  for (size_t out = 0; out < y.size(); ++out) {
    for (size_t start = 0; start < width; start += width / 8) {
      float part = 0;
      for (size_t i = start; i < start + width / 8; ++i)
        part += x[out / side * width + i] * w[out % side * width + i];
      y[out] = round_to(Bf16, y[out] + round_to(Bf16, part));
    }
  }
  const OwnedWeight weight(w, width);
  Case{reference::Linear{*weight}, {matrix_of(x, width)}, y}.expect_clean_but_sees(
      {.precision = Bf16, .split_k = 8}, 1.1F);
}

TEST(Noise, TruncatingAccumulator) {
  constexpr size_t width = 14336;
  Random random({6});
  Floats x = normal_values(random, width);
  Floats w = normal_values(random, 32 * width);
  Floats y(32);
  for (size_t i = 0; i < w.size(); ++i) {
    w[i] = std::copysign(w[i], x[i % width]);
    float& sum = y[i / width];
    const double exact = sum + double{w[i]} * x[i % width];
    sum = static_cast<float>(exact);
    if (i % 16 == 0 && sum > exact)
      sum = std::nextafter(sum, 0.0F);  // once for each group of products
  }
  const OwnedWeight weight(w, width);
  Case{reference::Linear{*weight}, {matrix_of(x, width)}, y}.expect_clean_but_sees(
      {.truncating_accumulator = true}, 1.001F);
}

TEST(Noise, SiluWrittenWithTanh) {
  Random random({21});
  const Floats gate = normal_values(random, 1 << 16, 8);
  const Floats up = normal_values(random, gate.size());
  Floats y(gate.size());
  for (size_t i = 0; i < y.size(); ++i) y[i] = gate[i] / 2 * (1 + std::tanh(gate[i] / 2)) * up[i];
  Case{reference::GatedActivation{Activation::Silu}, {matrix_of(gate, 256), matrix_of(up, 256)}, y}
      .expect_clean_but_sees({F32}, 1.00001F);
}

// Either side of a product may be too small for f16, and be cast only after it was recorded.
TEST(Noise, ValuesThatUnderflowWhenCastToF16) {
  constexpr size_t width = 1024;
  for (const bool flushes : {false, true}) {
    for (const bool weights_are_tiny : {false, true}) {
      SCOPED_TRACE(std::to_string(flushes) + " " + std::to_string(weights_are_tiny));
      Random random({22});
      Floats w = normal_values(random, 16 * width);
      Floats x = normal_values(random, 16 * width);
      for (size_t i = 0; i < width; ++i) (weights_are_tiny ? w : x)[i] *= 1e-6F;
      const auto cast = [&](float value) {
        return flushes && std::abs(value) < 0x1p-14F ? 0 : round_to(F16, value);
      };
      Floats y(16 * 16);
      for (size_t i = 0; i < y.size(); ++i) {
        for (size_t k = 0; k < width; ++k)
          y[i] += cast(x[i / 16 * width + k]) * cast(w[i % 16 * width + k]);
        y[i] = cast(y[i]);
      }
      const OwnedWeight weight(w, width);
      Case{reference::Linear{*weight}, {matrix_of(x, width)}, y}.expect_clean_but_sees(
          {.precision = F16, .flush_to_zero = flushes}, 1.01F);
    }
  }
}

}  // namespace
}  // namespace lockstep
