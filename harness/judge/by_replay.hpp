#pragma once

#include "harness/judge/coverage.hpp"
#include "harness/replay/weight_grid.hpp"

namespace lockstep {

// A trace with all that the options leave open settled, ready for replay.
struct PreparedReplay {
  PreparedReplay(const reference::Graph& graph, const Trace& trace, const JudgeOptions& options,
                 const RowSet& rows);
  PreparedReplay(const PreparedReplay&) = delete;
  PreparedReplay& operator=(const PreparedReplay&) = delete;

  const ResolvedNumerics numerics;
  const AlignedTrace aligned;
  ReplayOptions how;
  const ReplayPlan plan;
  std::optional<WeightGrid> weight_grid;  // if the engine quantises the weights by itself
};

// Replays `rows` of the main stream and all of any other, explains what that finds, and enters the
// method, numerics and notes in `verdict`.
std::vector<SiteJudgement> judge_by_replay(reports::Verdict& verdict, Coverage& coverage,
                                           const reference::Graph& graph, const Trace& trace,
                                           const JudgeOptions& options, const RowSet& rows);

}  // namespace lockstep
