#include <gtest/gtest.h>

#include "harness/judge/judge.hpp"
#include "harness/trace/memory_trace.hpp"
#include "reference/graph/session.hpp"
#include "tests/support/fixtures.hpp"

// Replay of a graph that belongs to no family, under names that no table has.
namespace lockstep {
namespace {

using namespace fixtures;
using reference::AxisMark;

// Levels in one tensor, and a scale for each row in another.
Matrix scaled_by_row(std::span<const Weight> buffers, RowRange rows) {
  Matrix values = reference::dequantize(buffers[0], rows);
  const std::vector<double> scales = reference::dequantize_row(buffers[1], 0);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (double& value : values[row]) value *= scales[row];
  }
  return values;
}

// A run of the reference, stored in f32.
MemoryTrace trace_of(const reference::Graph& graph) {
  struct Recorder final : reference::Observer {
    bool wants(Site /*site*/) const override { return true; }
    void observe(Site site, const Matrix& rows) override { values[site] = rows; }
    std::map<Site, Matrix> values;
  } recorder;
  const std::vector<Token> tokens = {3, 1, 4, 1, 5, 2};
  reference::Session(graph, {}).feed(tokens, &recorder);
  MemoryTrace trace;
  trace.timeline.append_step(tokens);
  trace.info.precision = "f32";
  for (const reference::Node& node : graph) {
    for (double& value : recorder.values[node.site].values) value = static_cast<float>(value);
    trace.set(node.site, recorder.values[node.site], node.type.row());
  }
  return trace;
}

class OpenGraph : public ::testing::Test {
 protected:
  OpenGraph() {
    const reference::TensorType flat{{{.size = 8}}};
    const reference::TensorType by_expert{{{AxisMark::Expert, 2}, {.size = 3}, {.size = 2}}};
    const reference::CodedWeight scaled(scaled_by_row, {*levels, *scales}, 12, 8);
    graph = {{{sites::embed}, reference::Embed{*table}, {}, flat},
             {norm, reference::RmsNorm{*gain, 1e-5}, {0}, flat},
             {experts, reference::Linear{scaled}, {1}, by_expert},
             {{SiteName("g.shared"), 0}, reference::Linear{*levels}, {1}, by_expert},
             {sum, reference::Add{}, {2, 3}, by_expert}};
  }

  std::vector<std::string> failing(const Trace& trace) const {
    std::vector<std::string> paths;
    for (const reports::Finding& one : judge(graph, trace, {}).findings)
      paths.push_back(one.place.path());
    return paths;
  }

  Random random{7};
  const OwnedWeight table{normal_values(random, 6 * 8), 8};
  const OwnedWeight gain{normal_values(random, 8), 8};
  const OwnedWeight levels{normal_values(random, 12 * 8), 8, WeightType::F16};
  const OwnedWeight scales{normal_values(random, 12), 12};
  // In the reverse of the order in which they sort.
  const Site norm{SiteName("z.norm"), 0};
  const Site experts{SiteName("m.experts"), 0};
  const Site sum{SiteName("a.sum"), 0};
  reference::Graph graph;
};

TEST_F(OpenGraph, IsJudgedInItsOwnOrder) {
  std::vector<std::string> paths;
  for (const reports::SiteResult& one : judge(graph, trace_of(graph), {}).sites) {
    EXPECT_EQ(one.status, reports::SiteStatus::Agrees);
    paths.push_back(one.place.path());
  }
  EXPECT_EQ(paths, (std::vector<std::string>{"embed", "layers/0/z.norm", "layers/0/m.experts",
                                             "layers/0/g.shared", "layers/0/a.sum"}));
}

TEST_F(OpenGraph, AWrongValueIsPlacedInItsExpertAcrossAGap) {
  MemoryTrace trace = trace_of(graph);
  trace.sites.erase(experts);
  trace.values[sum][4][7] += 0.01;
  const reports::Finding finding = judge(graph, trace, {}).findings.at(0);
  EXPECT_EQ(finding.after.value().path(), norm.path());
  EXPECT_EQ(finding.position, 4);
  EXPECT_EQ(finding.heads, std::vector<size_t>{1});
  EXPECT_EQ(finding.column, 1U);
}

TEST_F(OpenGraph, ScalesInAnotherTensorCount) {
  reference::Graph unscaled = graph;
  unscaled[2].op = reference::Linear{*levels};
  EXPECT_EQ(failing(trace_of(unscaled)), std::vector{experts.path()});
  const reference::CodedWeight& weight = *reference::output_weights(graph[2].op);
  EXPECT_EQ(weight.part({5, 9}).row(1)[2],
            reference::dequantize_row(*levels, 6)[2] * reference::dequantize_row(*scales, 0)[6]);
}

TEST_F(OpenGraph, AFaultIsNamedWithoutARole) {
  reference::Graph faulty = graph;
  faulty[1].op = reference::RmsNorm{*gain, 0.1};
  EXPECT_EQ(judge(graph, trace_of(faulty), {}).findings.at(0).cause.value().name, "norm-eps");
}

TEST_F(OpenGraph, ANodesOwnTypeSetsItsNoise) {
  MemoryTrace trace = trace_of(graph);
  const auto passes_as = [&](reference::Dtype dtype) {
    graph.back().type.dtype = dtype;
    return failing(trace).empty();
  };
  EXPECT_TRUE(passes_as(reference::Dtype::F32));
  EXPECT_FALSE(passes_as(reference::Dtype::Integer));
  for (double& value : trace.values[sum].values)
    value = round_to(Precision::Bf16, static_cast<float>(value));
  EXPECT_TRUE(passes_as(reference::Dtype::Bf16));
  EXPECT_FALSE(passes_as(reference::Dtype::OfEngine));
}

}  // namespace
}  // namespace lockstep
