#include "harness/findings/tally.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "harness/numerics/noise.hpp"

namespace lockstep {
namespace {

using Doubles = std::vector<double>;

TEST(Comparator, NeverPassesWhatIsNotFinite) {
  for (const double bad : Doubles{NAN, INFINITY, -INFINITY}) {
    for (const double limit : Doubles{0, 1, INFINITY, NAN}) {
      EXPECT_GT(error_ratio(1, bad, limit), 1);
      EXPECT_GT(error_ratio(bad, 1, limit), 1);
      EXPECT_GT(error_ratio(bad, bad, limit), 1);
    }
  }
  EXPECT_GT(error_ratio(1, 2, NAN), 1);
}

TEST(Comparator, IsSymmetricInSign) {
  EXPECT_EQ(error_ratio(-5, -1000, 1), 995);
  EXPECT_EQ(error_ratio(5, -5, 1), 10);
  EXPECT_EQ(error_ratio(-5, -5.5, 1), 0.5);
  EXPECT_EQ(error_ratio(0, -0.0, 0), 0);
}

TEST(Comparator, SkipsOnlyWhatIsMarked) {
  const Cell cell =
      compare_elements(Doubles{0, 4, 4}, Doubles{NAN, 4.5, 7}, Doubles{not_judged, 1, 1});
  EXPECT_EQ(cell.column, 2U);
  EXPECT_EQ(cell.ratio, 3);
  EXPECT_FALSE(cell.blind);
  EXPECT_TRUE(compare_elements(Doubles{4}, Doubles{4}, Doubles{5}).blind);
}

TEST(Tally, FirstIsByPositionThenSequence) {
  Timeline timeline;
  for (const RowInfo row : {RowInfo{0, 0, 0, 1}, {0, 1, 0, 1}, {0, 0, 1, 0}, {0, 1, 1, 0}})
    timeline.append(row);
  Tally tally({SiteKind::QRope, 2}, {3, 4}, timeline);
  tally.add_row(0, std::vector<Cell>{{0.5}, {}, {}});
  tally.add_row(1, std::vector<Cell>{{90}, {}, {}});
  tally.add_row(3, std::vector<Cell>{{}, {1}, {2}});
  const SiteJudgement judgement = tally.finish("replay");
  ASSERT_TRUE(judgement.finding);
  EXPECT_EQ(judgement.finding->position, 1);
  EXPECT_EQ(judgement.finding->sequence, 0);
  EXPECT_EQ(judgement.finding->ratio, 2);
  EXPECT_EQ(judgement.finding->heads, (std::vector<size_t>{0, 2}));
  EXPECT_EQ(judgement.result.ratio, 90);
}

TEST(Tally, AHeadInWhichZerosWouldPassLeavesTheSiteUnjudged) {
  Timeline timeline;
  timeline.append({});
  Tally tally({SiteKind::AttnContext, 0}, {2, 4}, timeline);
  tally.add_row(0, std::vector<Cell>{{}, {.blind = true}});
  EXPECT_EQ(tally.finish("replay").result.status, reports::SiteStatus::Unjudged);
}

}  // namespace
}  // namespace lockstep
