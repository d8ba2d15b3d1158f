#pragma once

#include "harness/commands/obligations.hpp"
#include "harness/models/any_model.hpp"
#include "harness/replay/replay.hpp"
#include "harness/replay/weight_grid.hpp"

namespace lockstep {

// Throws, naming the difference, if the trace says that it is of another model.
void require_made_by(const Trace& trace, const AnyModel& model);

// A trace with all that the options leave open settled, ready for replay.
struct PreparedReplay {
  PreparedReplay(const Trace& trace, const AnyModel& model, const JudgeOptions& options,
                 const RowSet& rows);
  PreparedReplay(const PreparedReplay&) = delete;
  PreparedReplay& operator=(const PreparedReplay&) = delete;

  const ResolvedNumerics numerics;
  const AlignedTrace aligned;
  ReplayOptions how;
  const ReplayPlan plan;
  std::optional<WeightGrid> weight_grid;  // if the engine quantises the weights by itself
};

// Replays `rows` of the trace, explains what that finds, and enters the method, numerics and notes
// in `verdict`.
std::vector<SiteJudgement> replay_into(reports::Verdict& verdict, Obligations& obligations,
                                       const Trace& trace, const AnyModel& model,
                                       const JudgeOptions& options, const RowSet& rows);

// Judges one trace by replay. Its tokens must start with `input`, which may be empty.
reports::Verdict check(const Trace& trace, const AnyModel& model, const JudgeOptions& options,
                       std::span<const Token> input = {});

}  // namespace lockstep
