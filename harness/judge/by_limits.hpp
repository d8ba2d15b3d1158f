#pragma once

#include "harness/judge/options.hpp"

namespace lockstep {

// Holds one trace to another's values, by the first limits that there are: the options', a
// golden's, or general ones. Enters the method and numerics in `verdict`.
std::vector<SiteJudgement> judge_by_limits(reports::Verdict& verdict, const TracePair& traces,
                                           const JudgeOptions& options);

}  // namespace lockstep
