#include "base/progress.hpp"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

TEST(Progress, SaysHowLongTheRestWillTake) {
  using std::chrono::seconds;
  EXPECT_EQ(describe_progress(0.25, seconds(10)), "25%, about 30 s left");
  EXPECT_EQ(describe_progress(0.25, seconds(60)), "25%, about 3 min left");
  EXPECT_EQ(describe_progress(0.25, seconds(3000)), "25%, about 2.5 h left");
  EXPECT_EQ(describe_progress(0.99, seconds(1)), "99%, about 1 s left");
}

TEST(Progress, GuessesNothingBeforeAnyWorkIsDone) {
  EXPECT_EQ(describe_progress(0, std::chrono::seconds(10)), "0%");
}

}  // namespace
}  // namespace lockstep
