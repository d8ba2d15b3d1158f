#pragma once

#include "harness/judge/recomputer.hpp"
#include "harness/judge/tally.hpp"

namespace lockstep {

struct ReplayResult {
  std::vector<SiteJudgement> sites;  // every chosen site of the model, in graph order
  std::vector<std::string> warnings;
  size_t spans = 0;  // sites judged across missing ones
};

// Recomputes each site from the trace's own inputs, so that only a faulty op stands out.
ReplayResult replay(const ReplayPlan& plan);

}  // namespace lockstep
