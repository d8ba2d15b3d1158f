#pragma once

#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

// Throws if the spec cannot run, or if one of its faults would change nothing in this job.
void require_runnable(const AnyModel& model, const RunSpec& spec, const Job& job);

}  // namespace lockstep
