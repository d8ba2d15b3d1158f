#include <gmock/gmock.h>

#include <cmath>
#include <lockstep/gtest.hpp>
#include <vector>

using lockstep::testing::MatchesReference;
using lockstep::testing::RmsNorm;

namespace {

// The kernel under test.
std::vector<float> rms_norm(std::vector<float> x, const std::vector<float>& gain, float eps) {
  float squares = 0;
  for (const float value : x) squares += value * value;
  const float scale = 1 / std::sqrt(squares / static_cast<float>(x.size()) + eps);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= scale * gain[i];
  return x;
}

TEST(RmsNorm, MatchesOnlyWithTheRightEpsilon) {
  const std::vector<float> x = {0.3F, -1.2F, 0.05F, 0.8F};
  const std::vector<float> gain = {1.0F, 0.5F, 2.0F, 1.5F};
  EXPECT_THAT(rms_norm(x, gain, 1e-5F), MatchesReference(RmsNorm{x, gain, 1e-5}));
  EXPECT_THAT(rms_norm(x, gain, 1e-6F), testing::Not(MatchesReference(RmsNorm{x, gain, 1e-5})));
}

}  // namespace
