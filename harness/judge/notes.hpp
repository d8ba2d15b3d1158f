#pragma once

#include "harness/judge/by_replay.hpp"

namespace lockstep {

// Adds what a reader should know of a replay: what made it less sharp, and what to try next.
void add_notes(reports::Verdict& verdict, const PreparedReplay& prepared,
               const std::vector<SiteJudgement>& sites);

}  // namespace lockstep
