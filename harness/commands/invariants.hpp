#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

// Runs the job's tokens in ways that must not change the result, and places any that does.
reports::Verdict check_invariants(const AnyModel& model, const RunSpec& spec, const Job& job,
                                  const JudgeOptions& options);

// As session_limits, for all of those runs.
engine::SessionLimits invariant_limits(const RunSpec& spec, const Job& job, bool attention_weights);

}  // namespace lockstep
