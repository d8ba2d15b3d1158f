#pragma once

#include "harness/commands/replies.hpp"

namespace lockstep {

// Finds the first wrong layer of a server that has no hook, by serving copies of the model that are
// cut to their first layers. `spec` is how the model was opened.
reports::Verdict bisect_by_cutting(const servers::Target& target, const AnyModel& model,
                                   const SpecOptions& spec, const servers::Wishes& wishes,
                                   const JudgeOptions& options);

}  // namespace lockstep
