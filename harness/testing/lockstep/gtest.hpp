#pragma once

#include <lockstep/kernel.hpp>
#include <ostream>
#include <utility>

namespace lockstep::testing {

// A GoogleTest matcher for any contiguous range of floats:
//   EXPECT_THAT(out, MatchesReference(RmsNorm{x, gain, 1e-5}, {"bf16"}));
class MatchesReference {
 public:
  using is_gtest_matcher = void;

  explicit MatchesReference(Op op, Numerics numerics = {})
      : op_(std::move(op)), numerics_(std::move(numerics)) {}

  bool MatchAndExplain(Floats output, std::ostream* listener) const {
    const Result result = check(op_, output, numerics_);
    if (listener != nullptr) *listener << result.message;
    return result.agrees;
  }

  void DescribeTo(std::ostream* out) const {
    *out << "matches the reference within the noise of " << numerics_.precision;
  }
  void DescribeNegationTo(std::ostream* out) const {
    *out << "differs from the reference by more than the noise of " << numerics_.precision;
  }

 private:
  Op op_;
  Numerics numerics_;
};

}  // namespace lockstep::testing
