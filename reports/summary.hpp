#pragma once

#include "reports/outline.hpp"

namespace lockstep::reports {

// As text, with an empty line between its blocks.
inline constexpr size_t most_summary_lines = 24;

// What one reads at a glance, with which every format for people opens.
std::vector<Block> summary_of(const Verdict& verdict);

}  // namespace lockstep::reports
