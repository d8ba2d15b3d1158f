#pragma once

#include "harness/judge/options.hpp"
#include "harness/servers/interview.hpp"

namespace lockstep {

// Gives a trace of replies its numerics: from what their server has said, if there is one, else
// from their values, else from the model. What is only assumed, and no option overrides, is put in
// words.
void assume_numerics(Trace& trace, const AnyModel& model, const JudgeOptions& options,
                     const servers::Interview* interview);

}  // namespace lockstep
