#pragma once

#include <functional>

#include "harness/judge/options.hpp"

namespace lockstep {

// A correct engine diverges if it is described wrongly. This judges a diverging trace again under
// likely other descriptions, and if one passes, warns with the option that states it. The verdict
// stays a divergence: only the user knows what the engine is meant to do.
void suggest_option(reports::Verdict& verdict, const Trace& trace, QkOrder order_used,
                    const JudgeOptions& options,
                    const std::function<reports::Verdict(const JudgeOptions&)>& judge);

}  // namespace lockstep
