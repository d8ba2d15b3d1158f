#pragma once

#include "harness/replay/recomputer.hpp"

namespace lockstep {

using ReplayedRows = std::map<size_t, Replayed>;  // by row

// A few noisy runs now and then make a value's noise several times too small, most of all in the
// large channels of trained models. So if only a few rows of a span fail, and not by far, this
// replays them with many runs. It returns them if they then all pass, also by their RMS, and else
// none. `ratios` has each row's worst error over its limit.
ReplayedRows second_opinion(const ReplayPlan& plan, size_t index, std::span<const double> ratios);

// A cached token that was not recorded may have gone to other experts in the engine than in any run
// of the reference. The few rows that attend to it then fail, where a stale entry spoils most that
// read it. Returns the failing rows if they are such rows, and else none.
RowSet rows_in_doubt(const ReplayPlan& plan, size_t index, std::span<const double> ratios);

}  // namespace lockstep
