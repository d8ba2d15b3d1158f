#pragma once

#include "harness/replay/recomputer.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

using RowsByExpert = std::map<size_t, std::vector<size_t>>;

// The judged rows that chose each expert. Empty unless just one choice of experts lies between the
// node and the recorded sites.
RowsByExpert rows_by_expert(const ReplayPlan& plan, size_t index, const Recomputer& recomputer,
                            const RowSet& judged);

// The experts that account for a site's wrong rows: every wrong row chose one of them, and nearly
// every row that chose one is wrong. Empty if there are none such, or if chance could give that.
std::vector<size_t> experts_to_blame(const RowsByExpert& chosen, const RowSet& judged,
                                     std::span<const double> row_ratios);

reports::Breakdown by_expert(const RowsByExpert& chosen, std::span<const double> row_ratios);

}  // namespace lockstep
