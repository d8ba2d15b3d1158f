#include <gtest/gtest.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "engine/avx/backend.hpp"
#include "engine/session.hpp"
#include "tests/support/fixtures.hpp"

namespace lockstep {
namespace {

using namespace fixtures;

// Keys and values are 32 wide: 64 bytes a token in f16, 34 in q8_0 and 18 in q4_0.
constexpr size_t hot_bytes = 2 * 64;
constexpr size_t cold_bytes = 34 + 18;

class MixedCacheTest : public ::testing::Test {
 protected:
  engine::Session session_with(const MixedCache& mixed) {
    return {
        model_, *backend_, {.context = 4096, .step_rows = 64, .cache = {WeightType::F16, mixed}}};
  }

 private:
  Model model_ = awkward_model(16);
  std::unique_ptr<engine::Backend> backend_ = avx::make_backend({});
};

TEST_F(MixedCacheTest, QuantisesWholeGroupsPastTheThresholdAndOutsideTheWindow) {
  engine::Session session =
      session_with({.window = 10, .threshold = 30, .group = 8, .layers = {1}});
  session.feed(some_tokens(29));
  EXPECT_TRUE(session.aged().empty());
  session.feed(some_tokens(1));
  ASSERT_EQ(session.aged().size(), 2U);
  EXPECT_EQ(session.aged()[1].begin, 8U);
  EXPECT_EQ(session.aged()[1].end, 16U);
  const auto stats = session.cache_stats();
  EXPECT_EQ(stats[0].cold_tokens, 0U);
  EXPECT_EQ(stats[0].bytes, 32 * hot_bytes);
  EXPECT_EQ(stats[1].cold_tokens, 16U);
  EXPECT_EQ(stats[1].hot_tokens, 14U);
  EXPECT_EQ(stats[1].bytes, 16 * cold_bytes + 16 * hot_bytes);
  EXPECT_GT(stats[1].quantizing_seconds, 0);
}

TEST_F(MixedCacheTest, RollsBackIntoAColdGroup) {
  engine::Session session = session_with({.window = 4, .threshold = 0, .group = 8});
  session.feed(some_tokens(30));
  session.rollback(0, 11);
  session.feed(some_tokens(3));
  EXPECT_EQ(session.cache_stats()[0].cold_tokens, 11U);
  EXPECT_EQ(session.cache_stats()[0].hot_tokens, 3U);
  session.reset();
  EXPECT_EQ(session.cache_stats()[0].bytes, 0U);
}

TEST_F(MixedCacheTest, TheWindowShrinksAtFourFifthsOfTheBudget) {
  // Two layers of 64 hot tokens are exactly 80%.
  engine::Session session = session_with({.window = 100, .group = 8, .budget = 2 * 80 * hot_bytes});
  session.feed(some_tokens(64));
  EXPECT_EQ(session.cache_stats()[0].cold_tokens, 0U);
  session.feed(some_tokens(1));
  EXPECT_EQ(session.cache_stats()[0].cold_tokens, 40U);
  EXPECT_LE(session.cache_stats()[0].bytes, 64 * hot_bytes);
}

#if defined(__GLIBC__) && !defined(LOCKSTEP_SANITIZE)
TEST_F(MixedCacheTest, ReallyFreesWhatTurnsCold) {
  const std::vector<Token> tokens = some_tokens(4096);
  engine::Session session = session_with({.group = 128});
  const size_t before = mallinfo2().uordblks;
  session.feed(tokens);
  const size_t held = mallinfo2().uordblks - before;
  const size_t reported = 2 * session.cache_stats()[0].bytes;
  EXPECT_EQ(reported, 2 * (3968 * cold_bytes + 128 * hot_bytes));
  EXPECT_GE(held, reported);
  EXPECT_LT(held, reported * 11 / 10);
}
#endif

}  // namespace
}  // namespace lockstep
