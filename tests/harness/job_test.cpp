#include "harness/run/job.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "base/error.hpp"

namespace lockstep {
namespace {

using Sizes = std::vector<size_t>;

Sizes steps(size_t input, size_t generated, std::string_view text = "") {
  return plan_job(std::vector<Token>(input), generated, text).steps;
}

TEST(Job, RepeatsTheLastStepSize) {
  EXPECT_EQ(steps(41, 0, "28,10,1"), (Sizes{28, 10, 1, 1, 1}));
  EXPECT_EQ(steps(5, 6, "4"), (Sizes{4, 4, 3}));
  for (const auto* text : {"0", "4,0", "x", ",", "-1"})
    EXPECT_THROW(steps(5, 0, text), Error) << text;
}

TEST(Job, DefaultHasPrefillChunkAndDecode) {
  EXPECT_EQ(steps(1, 0), (Sizes{1}));
  EXPECT_EQ(steps(5, 0), (Sizes{2, 2, 1}));
  EXPECT_EQ(steps(5, 2), (Sizes{3, 2, 1, 1}));
  for (size_t input = 5; input < 3000; ++input) {
    const Sizes sizes = steps(input, 0);
    ASSERT_EQ(std::accumulate(sizes.begin(), sizes.end(), size_t{0}), input);
    ASSERT_GE(std::ranges::count_if(sizes, [](size_t rows) { return rows > 1; }), 2);
    ASSERT_EQ(sizes.back(), 1U);
    ASSERT_LE(std::ranges::max(sizes), 512U);
  }
}

TEST(Job, ReadsIdsAsPeopleWriteThem) {
  for (const auto* text :
       {"1,20,3", "1 20 3", "[1, 20, 3]", "[[1, 20, 3]]", "1\r\n20\r\n3\r\n", "1,020,3,",
        "(1, 20, 3,)", "1,\n20,\n3,\n",
        "tensor([[ 1, 20,\n  3]], device='cuda:0', dtype=torch.int32)",
        "array([ 1, 20,  3], dtype=uint32)", "[np.int64(1), np.int64(20), np.int64(3)]"}) {
    EXPECT_EQ(parse_tokens(text), (std::vector{1, 20, 3})) << text;
  }
  for (const auto* text : {"1,x", "1.5", "-1", "4294967297", "tensor([1, ..., 3])", "1,,2", "1, ,2",
                           ",1", "[,1]", "1,2,,"})
    EXPECT_THROW(parse_tokens(text), Error) << text;
}

}  // namespace
}  // namespace lockstep
