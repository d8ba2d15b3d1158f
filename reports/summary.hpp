#pragma once

#include "reports/outline.hpp"

namespace lockstep::reports {

// What one reads at a glance: the printed verdict, and the top of the HTML page.
std::vector<Block> summary_of(const Verdict& verdict);

}  // namespace lockstep::reports
