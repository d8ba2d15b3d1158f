#pragma once

#include "harness/commands/bisect/shrink.hpp"
#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

// Verifies the job and, if it diverges, gives the verdict on the smallest input that diverges at
// the same place. For a backend it also tests whether the reference's op in that place mends the
// logits.
reports::Verdict bisect(const AnyModel& model, const RunSpec& spec, const Job& job,
                        const JudgeOptions& options);
reports::Verdict bisect_with(decltype(shrink) shrinker, const AnyModel& model, const RunSpec& spec,
                             const Job& job, const JudgeOptions& options);

}  // namespace lockstep
