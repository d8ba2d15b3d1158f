#pragma once

#include "harness/replay/power.hpp"

namespace lockstep {

// What a replay carries along beside its own values.
struct Probes {
  std::span<const size_t> sublayer_outputs;
  Responses sublayers;  // for its power
  Responses faults;     // for the errors' leaning
};

// Judges some rows of one node. The plan may repeat rows of `run`, and the judgement speaks of
// those that they repeat.
SiteJudgement judge_node(const ReplayPlan& plan, size_t index, const RowSet& rows,
                         const Recomputer& recomputer, const Probes& probes, const Timeline& run);

}  // namespace lockstep
