#include <gtest/gtest.h>

#include <numeric>

#include "harness/judge/judge.hpp"
#include "harness/trace/memory_trace.hpp"
#include "tests/support/fixtures.hpp"

// An encoder over patches, and a decoder over queries that attends to it. There is no model file
// and no token. The engine is written here, in f32, and shares nothing with the reference's ops.
namespace lockstep {
namespace {

using namespace fixtures;

class TwoStreams : public ::testing::Test {
 protected:
  static constexpr size_t head_dim = 8;
  static constexpr size_t width = 2 * head_dim;
  using Sequences = std::vector<int32_t>;  // by row

  struct Faults {
    float cross_scale = 0.25F;
    float encoder_gain = 1;
    bool encoder_is_causal = false;
    bool mixes_images = false;
  };

  TwoStreams() {
    for (Floats& matrix : matrices) {
      matrix = normal_values(random, width * width, 0.3F);
      weights.emplace_back(matrix, width);
    }
    const reference::Attention attention{
        {.heads = 2, .kv_heads = 2, .head_dim = head_dim, .scale = 0.25, .is_causal = false}};
    const auto add = [&](const char* name, int layer, const char* stream, reference::Op op,
                         std::vector<size_t> inputs) {
      const RowShape shape =
          reference::reads_cache(op) ? RowShape{2, head_dim} : RowShape{0, width};
      graph.push_back({{SiteName(name), layer},
                       std::move(op),
                       std::move(inputs),
                       reference::TensorType::of(shape),
                       stream});
    };
    add("pixels", no_layer, "patches", reference::InputTensor{}, {});
    add("encoder.q", 0, "patches", reference::Linear{*weights[0]}, {0});
    add("encoder.attention", 0, "patches", attention, {1, 0, 0});
    add("encoder.out", 0, "patches", reference::Add{}, {0, 2});
    add("queries", no_layer, "", reference::InputTensor{}, {});
    add("cross.k", 1, "patches", reference::Linear{*weights[1]}, {3});
    add("cross.v", 1, "patches", reference::Linear{*weights[2]}, {3});
    add("cross.attention", 1, "", attention, {4, 5, 6});
    add("decoder.out", 1, "", reference::Add{}, {4, 7});
  }

  static Floats multiply(const Floats& matrix, const Floats& x) {
    Floats y(x.size());
    for (size_t i = 0; i < y.size(); ++i) {
      for (size_t k = 0; k < width; ++k)
        y[i] += matrix[i % width * width + k] * x[i - i % width + k];
    }
    return y;
  }

  static Floats sum(Floats a, const Floats& b) {
    std::ranges::transform(a, b, a.begin(), std::plus());
    return a;
  }

  template <typename Sees>
  static Floats attend(const Floats& q, const Floats& k, const Floats& v, float scale,
                       const Sees& sees) {
    Floats y(q.size());
    for (size_t at = 0; at < q.size(); at += head_dim) {
      float total = 0;
      for (size_t key = at % width; key < k.size(); key += width) {
        if (!sees(at / width, key / width)) continue;
        const float weight =
            std::exp(scale * std::inner_product(&q[at], &q[at] + head_dim, &k[key], 0.0F));
        total += weight;
        for (size_t i = 0; i < head_dim; ++i) y[at + i] += weight * v[key + i];
      }
      for (size_t i = 0; i < head_dim; ++i) y[at + i] /= total;
    }
    return y;
  }

  MemoryTrace run(const Faults& faults) const {
    const auto within_image = [&](size_t row, size_t key) {
      return images[row] == images[key] && (key <= row || !faults.encoder_is_causal);
    };
    const auto across = [&](size_t row, size_t key) {
      return askers[row] == images[key] || faults.mixes_images;
    };
    const Floats q = multiply(matrices[0], pixels);
    Floats mixed = attend(q, pixels, pixels, 0.25F, within_image);
    for (float& value : mixed) value *= faults.encoder_gain;
    const Floats encoded = sum(pixels, mixed);
    const Floats k = multiply(matrices[1], encoded);
    const Floats v = multiply(matrices[2], encoded);
    const Floats context = attend(queries, k, v, faults.cross_scale, across);
    const std::vector all{pixels, q, mixed, encoded, queries, k, v, context, sum(queries, context)};

    MemoryTrace trace;
    for (const auto& [timeline, sequences] :
         {std::pair{&trace.timeline, &askers}, {&trace.other_streams["patches"], &images}}) {
      for (const int32_t sequence : *sequences)
        timeline->append(
            {.position = static_cast<int32_t>(timeline->length(sequence)), .sequence = sequence});
    }
    for (size_t i = 0; i < all.size(); ++i)
      trace.set(graph[i].site, matrix_of(all[i], width), graph[i].type.row(), graph[i].stream);
    return trace;
  }

  MemoryTrace result_alone(const Faults& faults) const {
    MemoryTrace trace = run(faults);
    for (const size_t node : {1, 2, 3, 5, 6, 7}) trace.sites.erase(graph[node].site);
    return trace;
  }

  Random random{35};
  const Sequences images = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
  const Sequences askers = {0, 0, 0, 0, 1, 1, 1};
  const Floats pixels = normal_values(random, images.size() * width);
  const Floats queries = normal_values(random, askers.size() * width);
  std::array<Floats, 3> matrices;
  std::deque<OwnedWeight> weights;
  reference::Graph graph;
};

TEST_F(TwoStreams, ACorrectEnginePassesWithNothingOnTrust) {
  for (const MemoryTrace& trace : {run({}), result_alone({})}) {
    const reports::Verdict verdict = judge(graph, trace, {});
    EXPECT_EQ(verdict.outcome, reports::Outcome::Pass);
    EXPECT_EQ(verdict.judged(), trace.sites.size() - 2);
    EXPECT_EQ(verdict.trusted, std::vector<std::string>());
    EXPECT_LT(verdict.sees.value(), 1e-3);
  }
}

TEST_F(TwoStreams, AWrongScaleInCrossAttentionIsPlacedAndFitted) {
  for (const MemoryTrace& trace :
       {run({.cross_scale = 0.3F}), result_alone({.cross_scale = 0.3F})}) {
    const reports::Verdict verdict = judge(graph, trace, {});
    ASSERT_EQ(verdict.findings.size(), 1U);
    EXPECT_EQ(verdict.findings[0].place.layer, 1);
    EXPECT_EQ(verdict.findings[0].cause.value().summary,
              "the engine scales the scores by another factor (scale 0.3, the model says 0.25)");
  }
}

TEST_F(TwoStreams, EachRowMustSeeAllOfItsOwnImageAndNoOther) {
  EXPECT_EQ(judge(graph, run({.encoder_is_causal = true}), {}).findings.at(0).place.site,
            "encoder.attention");
  EXPECT_EQ(judge(graph, run({.mixes_images = true}), {}).findings.at(0).place.site,
            "cross.attention");
}

TEST_F(TwoStreams, AFaultInTheEncoderIsNamedFromTheOtherStream) {
  const reports::Finding finding =
      judge(graph, result_alone({.encoder_gain = 1.02F}), {}).findings.at(0);
  EXPECT_EQ(finding.cause.value().summary,
            "the engine has another value or sign for a constant (a factor on "
            "layers.0.encoder.attention, before add; value 1.02, the model says 1)");
}

TEST_F(TwoStreams, WhatIsMissingIsRefusedOrTakenOnTrust) {
  MemoryTrace trace = run({});
  trace.sites.erase(graph.back().site);
  EXPECT_EQ(judge(graph, trace, {}).trusted,
            std::vector<std::string>{"all or part of 'layers/1/decoder.out'"});
  trace.sites.erase(graph.front().site);
  EXPECT_THROW(judge(graph, trace, {}), Error);
  trace = run({});
  trace.other_streams.clear();
  EXPECT_THROW(judge(graph, trace, {}), Error);
}

}  // namespace
}  // namespace lockstep
