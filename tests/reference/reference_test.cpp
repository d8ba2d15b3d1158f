#include <gtest/gtest.h>

#include <cmath>

#include "base/dense_math.hpp"
#include "reference/graph/session.hpp"
#include "tests/support/fixtures.hpp"

namespace lockstep {
namespace {

using namespace fixtures;
using Doubles = std::vector<double>;

void expect_near(const Doubles& actual, const Doubles& expected, double tolerance = 1e-12) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], tolerance) << i;
}

Doubles evaluate(const reference::Op& op, const std::vector<Matrix>& inputs) {
  const Timeline timeline = timeline_of(inputs[0].rows.end);
  reference::Call call{timeline, inputs[0].rows, {}};
  for (const Matrix& input : inputs) call.inputs.push_back(&input);
  return reference::evaluate(op, call).values;
}

TEST(Reference, GivesTheValuesOfTheFormulas) {
  const OwnedWeight gain({2, -1}, 2);
  expect_near(evaluate(reference::RmsNorm{*gain, 11}, {matrix_of({1, 7}, 2)}), {2.0 / 6, -7.0 / 6});
  const OwnedWeight weight({1, 2, 3, 4, 5, 6}, 2);
  expect_near(evaluate(reference::Linear{*weight}, {matrix_of({10, 1}, 2)}), {12, 34, 56});
  expect_near(evaluate(reference::GatedActivation{}, {matrix_of({1}, 1), matrix_of({3}, 1)}),
              {3 / (1 + std::exp(-1))});

  const Doubles quarter_turn = {std::acos(0), 0};
  const Matrix x = matrix_of({1, 2, 3, 4}, 4, 1);
  expect_near(evaluate(reference::Rope{quarter_turn, 4, QkOrder::Halves}, {x}), {-3, 2, 1, 4});
  expect_near(evaluate(reference::Rope{quarter_turn, 4, QkOrder::Interleaved}, {x}), {-2, 1, 3, 4});

  // The second row's scores are 0 and ln 3, so its probabilities are 1/4 and 3/4.
  const reference::Attention attention{{1, 1, 1, std::log(3)}};
  expect_near(
      evaluate(attention, {matrix_of({1, 1}, 1), matrix_of({0, 1}, 1), matrix_of({8, 4}, 1)}),
      {8, 5});
}

TEST(Reference, DoesNotDependOnStepsOrThreads) {
  const Model model = awkward_model();
  const reference::Graph graph = reference::build_graph(model);
  const std::vector<Token> tokens = some_tokens(12);
  reference::Session stepped(graph, {3});
  stepped.feed(std::span(tokens).first(7));
  stepped.feed(std::span(tokens).subspan(7, 4));
  EXPECT_EQ(stepped.feed(std::span(tokens).last(1)), reference::Session(graph, {1}).feed(tokens));
}

TEST(Reference, OpenBlasAgreesWithTheScalarProducts) {
  const Model model = awkward_model();
  const reference::Graph graph = reference::build_graph(model);
  for (const size_t rows : {1, 33}) {
    expect_near(reference::Session(graph, {2, &openblas_products}).feed(some_tokens(rows)),
                reference::Session(graph, {}).feed(some_tokens(rows)));
  }
}

TEST(Reference, DenseExpIsExpToTheLastFewBits) {
  for (int step = -70000; step <= 3000; step += 7)
    ASSERT_NEAR(dense_exp(step / 100.0) / std::exp(step / 100.0), 1, 1e-15) << step;
  EXPECT_EQ(dense_exp(-INFINITY), 0);
  EXPECT_TRUE(std::isnan(dense_exp(NAN)));
}

TEST(Timeline, FollowsSequencesAndRewinds) {
  Timeline timeline;
  for (const int32_t sequence : {0, 1, 0, 1, 0}) timeline.append({.sequence = sequence});
  timeline.rewind({1, 0, 1});
  timeline.append({.step = 1, .sequence = 0});
  EXPECT_EQ(timeline.history(3), (std::vector<size_t>{1, 3}));
  EXPECT_EQ(timeline.history(4), (std::vector<size_t>{0, 2, 4}));
  EXPECT_EQ(timeline.history(5), (std::vector<size_t>{0, 5}));
  EXPECT_EQ(timeline.longest(), 3U);
  EXPECT_ANY_THROW(timeline.rewind({2, 1, 3}));
}

}  // namespace
}  // namespace lockstep
