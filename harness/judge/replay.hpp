#pragma once

#include "harness/judge/tally.hpp"
#include "harness/trace/aligned.hpp"
#include "harness/trace/filter.hpp"
#include "harness/trace/numerics.hpp"

namespace lockstep {

struct ReplayOptions {
  SiteFilter filter;
  RowSet rows;  // to judge
  Numerics numerics;
  reference::Compute compute;
};

struct ReplayResult {
  std::vector<SiteJudgement> sites;  // every chosen site of the model, in graph order
  std::vector<std::string> warnings;
  size_t spans = 0;  // sites judged across missing ones
};

// Recomputes each site from the trace's own inputs, so that only a faulty op stands out.
ReplayResult replay(const AlignedTrace& trace, const Model& model, const ReplayOptions& options);

}  // namespace lockstep
