#include "engine/avx/kernels.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "engine/avx/backend.hpp"
#include "reference/codecs/cache_rounding.hpp"
#include "reference/codecs/dequantize.hpp"
#include "tests/support/fixtures.hpp"
#include "tests/support/on_device.hpp"

namespace lockstep {
namespace {

using namespace fixtures;

const std::vector<size_t> awkward_widths = {1, 3, 15, 16, 17, 31, 32, 33, 172, 255, 257, 600};

// An output between guard values, filled with NaN so that an unwritten value fails.
class Output {
 public:
  Output(size_t count, size_t width)
      : memory_(count * width + 2 * guard, sentinel), rows_{&memory_[guard], count, width} {
    std::fill_n(rows_.data, rows_.size(), NAN);
  }

  engine::Rows rows() const { return rows_; }
  std::span<const float> values() const {
    EXPECT_EQ(std::ranges::count(memory_, sentinel), 2 * guard)
        << "a write went outside the output";
    return {rows_.data, rows_.size()};
  }

 private:
  static constexpr size_t guard = 64;
  static constexpr float sentinel = -12345.678F;
  Floats memory_;
  engine::Rows rows_;
};

class Kernel : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda") {
      SKIP_WITHOUT_A_GPU();
      return;
    }
    const auto supported = avx::supported_kernels();
    if (std::ranges::count(supported, GetParam(), &avx::Kernels::name) == 0)
      GTEST_SKIP() << "this CPU lacks " << GetParam();
    backend_ = avx::make_backend({Precision::F32, 2, GetParam()});
    backend_->prepare({300, 4200, 300, 130});
  }

  void run(const engine::Op& op) { backend_ ? backend_->run({}, op) : OnDevice::run(op); }

  // Correct kernels stay well below the limit.
  static void expect_matches(const reference::Op& op, const std::vector<Matrix>& inputs,
                             const Output& out, const Timeline& timeline = {}) {
    reference::Call call{timeline, inputs[0].rows, {}};
    for (const Matrix& input : inputs) call.inputs.push_back(&input);
    EXPECT_LT(score(op, call, out.values(), {.eager_attention = false}), 4);
  }

  void test_linear(WeightType type, size_t rows, size_t inputs, size_t outputs) {
    SCOPED_TRACE(fmt::format("{}: {} rows, {} to {}", info(type).name, rows, inputs, outputs));
    const OwnedWeight weight(normal_values(random, outputs * inputs), inputs, type);
    Floats x = normal_values(random, rows * inputs);
    const Output out(rows, outputs);
    run(engine::Linear{rows_of(x, inputs), *weight, out.rows()});
    expect_matches(reference::Linear{*weight}, {matrix_of(x, inputs)}, out);
  }

  void test_attention(size_t head_dim, size_t cached, size_t rows, float spread, float cap = 0,
                      size_t window = 0) {
    SCOPED_TRACE(
        fmt::format("head size {}, {} rows after {}, spread {}", head_dim, rows, cached, spread));
    const reference::AttentionShape shape{6, 2, head_dim, 0.25, cap, window};
    const size_t slots = cached + rows;
    const size_t kv_width = 2 * head_dim;
    Floats q = normal_values(random, rows * 6 * head_dim, spread);
    Floats k = normal_values(random, slots * kv_width);
    Floats v = normal_values(random, slots * kv_width);
    std::vector<engine::KeyRange> visible(rows);
    for (size_t row = 0; row < rows; ++row) {
      const size_t end = cached + row + 1;
      visible[row] = {window == 0 ? 0 : end - std::min(end, window), end};
    }
    const std::vector<size_t> kv_head_of = {0, 0, 0, 1, 1, 1};
    const Output out(rows, 6 * head_dim);
    const Output scores(rows, 6 * slots);
    const Output probs(rows, 6 * slots);
    run(engine::Attention{.queries = rows_of(q, 6 * head_dim),
                          .keys = std::array{page_of(k, kv_width)},
                          .values = std::array{page_of(v, kv_width)},
                          .head_dim = head_dim,
                          .kv_head_of = kv_head_of,
                          .visible = visible,
                          .scale = 0.25F,
                          .cap = cap,
                          .out = out.rows(),
                          .scores = scores.rows(),
                          .probs = probs.rows()});

    const Timeline timeline = timeline_of(slots);
    const std::vector inputs = {matrix_of(q, 6 * head_dim, cached), matrix_of(k, kv_width),
                                matrix_of(v, kv_width)};
    const Floats recorded(scores.values().begin(), scores.values().end());
    expect_matches(reference::Scores{shape}, inputs, scores, timeline);
    expect_matches(reference::Softmax{shape}, {matrix_of(recorded, 6 * slots, cached)}, probs,
                   timeline);
    expect_matches(reference::Attention{shape}, inputs, out, timeline);
  }

  Random random{7};

 private:
  std::unique_ptr<engine::Backend> backend_;
};

TEST_P(Kernel, EmbedDecodesEveryTypeExactly) {
  for (const WeightTypeInfo& type : backend_types) {
    for (const size_t blocks : {1, 3, 7, 33}) {
      const size_t width = blocks * type.block_values % 2048;
      const OwnedWeight table(normal_values(random, 3 * width), width, type.type);
      const std::vector<Token> tokens = {2};
      const Output out(1, width);
      run(engine::Embed{*table, tokens, 1, out.rows()});
      const auto exact = reference::dequantize_row(*table, 2);
      EXPECT_EQ(Floats(out.values().begin(), out.values().end()),
                Floats(exact.begin(), exact.end()))
          << type.name << " x " << width;
    }
  }
}

TEST_P(Kernel, DecodesEveryHalf) {
  std::vector<uint16_t> bits(1U << 16);
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = static_cast<uint16_t>(i);
  const Weight halves{WeightType::F16, 1, bits.size(), std::as_bytes(std::span(bits)).data()};
  const Output out(1, bits.size());
  run(engine::Embed{halves, std::array<Token, 1>{}, 1, out.rows()});
  const auto decoded = out.values();
  const auto exact = reference::dequantize_row(halves, 0);
  for (size_t i = 0; i < bits.size(); ++i) {
    ASSERT_TRUE(decoded[i] == exact[i] || (std::isnan(decoded[i]) && std::isnan(exact[i]))) << i;
  }
}

TEST_P(Kernel, LinearAtAwkwardWidths) {
  for (const WeightTypeInfo& type : backend_types) {
    const size_t block = type.block_values;
    for (const size_t inputs :
         block == 1 ? awkward_widths : std::vector{block, 3 * block, 512 + block}) {
      for (const size_t rows : {1, 5}) test_linear(type.type, rows, inputs, 13);
    }
  }
}

// Wider than a GPU's block of threads covers at once.
TEST_P(Kernel, WideRows) {
  for (const size_t inputs : {1024, 1025, 2055}) test_linear(WeightType::F16, 2, inputs, 3);
  test_linear(WeightType::Q4_K, 2, 1280, 3);
  constexpr size_t width = 4099;
  const OwnedWeight gain(normal_values(random, width), width);
  Floats x = normal_values(random, 2 * width);
  const Output out(2, width);
  run(engine::RmsNorm{rows_of(x, width), *gain, 1e-5F, out.rows()});
  expect_matches(reference::RmsNorm{*gain, 1e-5F}, {matrix_of(x, width)}, out);
}

TEST_P(Kernel, LinearAtAwkwardRowAndOutputCounts) {
  for (const size_t rows : {1, 2, 3, 4, 8, 9, 15, 16, 17, 31, 32, 33, 255, 256, 257, 261}) {
    for (const size_t outputs : {1, 11, 47, 48, 49, 101})
      test_linear(WeightType::F32, rows, 33, outputs);
  }
}

// With no budget the weights are repacked for each product, and with one only for the first.
TEST_P(Kernel, ProductsOfInputsIn8Bits) {
  if (GetParam() == "cuda") GTEST_SKIP() << "q8 is for the CPU";
  for (const WeightTypeInfo& type : backend_types) {
    for (const auto& [rows, outputs] :
         {std::pair<size_t, size_t>{1, 101}, {3, 1}, {65, 33}, {261, 17}}) {
      SCOPED_TRACE(fmt::format("{}: {} rows, {} outputs", type.name, rows, outputs));
      const size_t inputs = 2 * std::max<size_t>(type.block_values, 48);
      Floats values = normal_values(random, outputs * inputs);
      Floats x = normal_values(random, rows * inputs);
      // The largest levels, all of one sign, must not overflow a sum of 16 bits.
      for (Floats* extreme : {&values, &x}) std::fill_n(extreme->begin(), 32, 9);
      values[0] = -9;
      const OwnedWeight weight(values, inputs, type.type);
      Matrix rounded = matrix_of(x, inputs);
      reference::round_as_cached(WeightType::Q8_0, rounded.values);
      std::set<Floats> results;
      for (const size_t budget : {size_t{0}, SIZE_MAX}) {
        const auto backend = avx::make_backend({Precision::Q8, 2, GetParam(), budget});
        backend->prepare({rows, inputs});
        for (int repeat = 0; repeat < 2; ++repeat) {
          const Output out(rows, outputs);
          backend->run({}, engine::Linear{rows_of(x, inputs), *weight, out.rows()});
          if (results.empty()) expect_matches(reference::Linear{*weight}, {rounded}, out);
          results.emplace(out.values().begin(), out.values().end());
        }
      }
      EXPECT_EQ(results.size(), 1);
    }
  }
}

TEST_P(Kernel, BiasAndSoftCap) {
  for (const size_t outputs : awkward_widths) {
    for (const float cap : {0.0F, 0.1F, 3.0F, 50.0F}) {
      SCOPED_TRACE(fmt::format("{} outputs, cap {}", outputs, cap));
      const OwnedWeight weight(normal_values(random, outputs * 9), 9);
      const OwnedWeight bias(normal_values(random, outputs, 3), outputs, WeightType::F16);
      Floats x = normal_values(random, 5 * 9);
      const Output out(5, outputs);
      run(engine::Linear{rows_of(x, 9), *weight, out.rows(), *bias, cap});
      expect_matches(reference::Linear{*weight, *bias, cap}, {matrix_of(x, 9)}, out);
    }
  }
}

TEST_P(Kernel, RmsNormOfRowsAndOfHeads) {
  for (const size_t width : awkward_widths) {
    for (const size_t heads : {1, 3}) {
      SCOPED_TRACE(fmt::format("{} x {}", heads, width));
      const OwnedWeight gain(normal_values(random, width), width, WeightType::BF16);
      Floats x = normal_values(random, 2 * heads * width, 0.01F);
      x[0] = 3000;
      const Output out(2, heads * width);
      run(engine::RmsNorm{rows_of(x, heads * width), *gain, 1e-5F, out.rows()});
      expect_matches(reference::RmsNorm{*gain, 1e-5F}, {matrix_of(x, heads * width)}, out);
    }
  }
}

TEST_P(Kernel, Rope) {
  const std::vector<int32_t> positions = {0, 1, 17, 131071};
  Timeline timeline;
  for (const int32_t position : positions) timeline.append({0, position, 0, 0});
  for (const QkOrder pairing : {QkOrder::Halves, QkOrder::Interleaved}) {
    for (const size_t head_dim : {2, 6, 18, 32, 34, 80}) {
      SCOPED_TRACE(fmt::format("{}, head size {}", name_of(pairing), head_dim));
      std::vector<double> frequencies(head_dim / 2);
      for (size_t pair = 0; pair < head_dim / 2; ++pair) frequencies[pair] = std::pow(0.7, pair);
      Floats x = normal_values(random, positions.size() * 3 * head_dim);
      const Output out(positions.size(), 3 * head_dim);
      run(engine::Rope{rows_of(x, 3 * head_dim), positions, frequencies, head_dim, pairing,
                       out.rows()});
      expect_matches(reference::Rope{frequencies, head_dim, pairing}, {matrix_of(x, 3 * head_dim)},
                     out, timeline);
    }
  }
}

TEST_P(Kernel, Attention) {
  for (const size_t head_dim : {2, 8, 18, 64, 66, 80, 130}) {
    test_attention(head_dim, 0, 19, 1);
    test_attention(head_dim, 31, 3, 1);
    test_attention(head_dim, 256, 1, 1);
    test_attention(head_dim, 9, 30, 20, 50, 17);
    test_attention(head_dim, 5, 12, 200);  // scores far past where exp overflows
  }
}

TEST_P(Kernel, StoreTouchesOnlyItsSlots) {
  Floats in = {1, 2, 3, 4, 5, 6};
  Floats cache(12);
  run(engine::Store{rows_of(in, 3), page_of(cache, 3), 1, 3 * sizeof(float)});
  EXPECT_EQ(cache, (Floats{0, 0, 0, 1, 2, 3, 4, 5, 6, 0, 0, 0}));
}

TEST_P(Kernel, CacheRoundingIsReproducedExactly) {
  constexpr size_t width = 96;
  for (const auto* name : {"f16", "bf16", "q8_0", "q4_0"}) {
    // Coarse values are full of ties, and tiny ones have scales that f16 cannot hold.
    for (const auto& [spread, coarseness] : {std::pair{1.0F, Precision::F32},
                                             {1.0F, Precision::Bf16},
                                             {1e-5F, Precision::F32},
                                             {1e-38F, Precision::F32},
                                             {0.0F, Precision::F32},
                                             {9000.0F, Precision::F16}}) {
      Floats in = normal_values(random, 200 * width, spread, coarseness);
      Floats memory(in.size());
      engine::CachePage page = page_of(memory, width);
      page.type = parse_cache(name).type;
      run(engine::Store{rows_of(in, width), page, 0, page.row_bytes()});
      std::vector<double> expected(in.begin(), in.end());
      reference::round_as_cached(page.type, expected);
      EXPECT_TRUE(reference::dequantize({page.type, page.slots, width, page.data}, {0, page.slots})
                      .values == expected)
          << name << " " << spread;
    }
  }
}

TEST_P(Kernel, AddAndGatedActivations) {
  for (const size_t width : awkward_widths) {
    for (const float spread : {1.0F, 60.0F}) {
      SCOPED_TRACE(fmt::format("width {}, spread {}", width, spread));
      Floats a = normal_values(random, 3 * width, spread);
      Floats b = normal_values(random, 3 * width);
      const std::vector inputs = {matrix_of(a, width), matrix_of(b, width)};
      const Output sum(3, width);
      run(engine::Add{rows_of(a, width), rows_of(b, width), sum.rows()});
      expect_matches(reference::Add{}, inputs, sum);
      for (const Activation kind : {Activation::Silu, Activation::Gelu, Activation::GeluTanh}) {
        const Output out(3, width);
        run(engine::GatedActivation{rows_of(a, width), rows_of(b, width), kind, out.rows()});
        expect_matches(reference::GatedActivation{kind}, inputs, out);
      }
    }
  }
}

TEST_P(Kernel, ActivationKeepsNan) {
  Floats gate = {NAN};
  Floats up = {1};
  run(engine::GatedActivation{rows_of(gate, 1), rows_of(up, 1), Activation::Silu, rows_of(up, 1)});
  EXPECT_TRUE(std::isnan(up[0]));
}

INSTANTIATE_TEST_SUITE_P(All, Kernel,
                         ::testing::Values("avx512-vnni", "avx512", "avx2", "neon-dotprod", "neon",
                                           "portable", "cuda"),
                         [](const auto& isa) { return replace_all(isa.param, "-", "_"); });

}  // namespace
}  // namespace lockstep
