#pragma once

#include "harness/commands/options.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

// Throws if a pass would claim too much: the trace's steps do not all hold the same sites, a site
// or layer that was asked for by name is absent, or nothing but the embedding was judged. A
// divergence stands whatever is missing. `model` may be null.
void require_coverage(const reports::Verdict& verdict, const Trace& trace, const AnyModel* model,
                      const JudgeOptions& options);

}  // namespace lockstep
