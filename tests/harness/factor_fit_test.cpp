#include <gtest/gtest.h>

#include "harness/causes/evidence.hpp"

namespace lockstep {
namespace {

// In f32 a value is some 10^7 noises, so a wrong factor's squared error dwarfs what it leaves.
TEST(FactorFit, KeepsASmallMisfitBesideAHugeError) {
  FactorFit fit;
  for (int pair = 1; pair <= 500; ++pair) {
    const double signal = 1e7 * pair;
    for (const double noise : {-1.0, 1.0}) fit.add(signal, 3 * signal + noise);
  }
  EXPECT_NEAR(fit.excess, 3, 1e-12);
  EXPECT_NEAR(fit.misfit, 1000, 0.01);
}

TEST(FactorFit, LeavesTheErrorOfValuesThatAreZero) {
  FactorFit fit;
  fit.add(0, 2);
  fit.add(4, 2);
  EXPECT_EQ(fit.excess, 0.5);
  EXPECT_EQ(fit.misfit, 4);
}

}  // namespace
}  // namespace lockstep
