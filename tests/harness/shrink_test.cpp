#include "harness/commands/bisect/shrink.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "base/random.hpp"

namespace lockstep {
namespace {

// A token that must come at or after some position, and after another; some need a later step too.
TEST(Shrink, NoTokenCanBeRemovedFromTheResult) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    Random random({seed});
    const auto late = static_cast<Token>(100 + random.bits() % 100);
    const auto early = static_cast<Token>(random.bits() % 100);
    const auto position = static_cast<ptrdiff_t>(1 + random.bits() % 99);
    const size_t steps = 1 + seed % 2;
    const auto fails = [&](const Job& job) {
      const auto at = std::ranges::find(job.tokens, late);
      return at != job.tokens.end() && at - job.tokens.begin() >= position &&
             std::find(job.tokens.begin(), at, early) != at && job.steps.size() >= steps;
    };
    std::vector<Token> tokens(200);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Job smallest = shrink(plan_job(tokens, 0, "60,30,1"), 50, fails);
    EXPECT_TRUE(fails(smallest)) << seed;
    // A token after the late one stays only if it is the whole of a step that is needed.
    const bool keeps_step =
        steps > 1 && smallest.steps.back() == 1 && smallest.tokens.back() != late;
    EXPECT_EQ(std::ssize(smallest.tokens), position + (keeps_step ? 2 : 1)) << seed;
    EXPECT_EQ(smallest.steps.size(), steps) << seed;
    EXPECT_EQ(std::reduce(smallest.steps.begin(), smallest.steps.end()), smallest.rows()) << seed;
  }
}

}  // namespace
}  // namespace lockstep
