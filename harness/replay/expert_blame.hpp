#pragma once

#include "harness/replay/recomputer.hpp"

namespace lockstep {

// The experts that account for a site's wrong rows: every wrong row chose one of them, and nearly
// every row that chose one is wrong. Empty if there are none such, or if chance could give that.
std::vector<size_t> experts_to_blame(const ReplayPlan& plan, size_t index,
                                     const Recomputer& recomputer, const RowSet& judged,
                                     const std::vector<bool>& is_wrong);

}  // namespace lockstep
