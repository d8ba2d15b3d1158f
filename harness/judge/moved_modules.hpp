#pragma once

#include "harness/judge/options.hpp"

namespace lockstep {

// Work may move from one module to the next between versions of transformers. Their sites are then
// far off, and yet all agrees without them, whereas a fault that large would show in the sites
// after it. This turns such a divergence into a pass that takes those sites on trust.
void excuse_moved_modules(reports::Verdict& verdict, const Trace& trace,
                          const reference::GraphOrigin& origin, JudgeOptions options,
                          const std::function<reports::Verdict(const JudgeOptions&)>& judge);

}  // namespace lockstep
