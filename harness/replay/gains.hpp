#pragma once

#include "harness/replay/replay.hpp"

namespace lockstep {

// Fails a site whose values each pass, but are together too large or too small for any rounding.
void judge_gains(const ReplayPlan& plan, size_t index, const Tally& tally,
                 SiteJudgement& judgement);

// Of sites that pass but are too large or small on average. These are only warnings, because a
// correct engine may round a constant badly.
std::vector<std::string> gain_warnings(const ReplayPlan& plan,
                                       const std::vector<SiteJudgement>& judgements);

}  // namespace lockstep
