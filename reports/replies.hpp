#pragma once

#include "reports/outline.hpp"

// The words for what only a verdict on replies has.
namespace lockstep::reports {

// For its first block: where an error shows, and what the gap from the reference amounts to.
std::vector<Line> lines_on_replies(const Verdict& verdict);

Block describe_tests(const RepliesJudged& replies);
Block describe_cuts(const RepliesJudged& replies);

// "7 replies"
std::string counted_replies(size_t count);

}  // namespace lockstep::reports
