#pragma once

#include "harness/replay/replay.hpp"

namespace lockstep {

// Of sites that pass but are too large or small on average. These are only warnings, because a
// correct engine may round a constant badly.
std::vector<std::string> gain_warnings(const ReplayPlan& plan,
                                       const std::vector<SiteJudgement>& judgements);

}  // namespace lockstep
