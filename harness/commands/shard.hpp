#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

// As Shard::job: a checksum of the trace's content, the model, its graph and the options, so that a
// verdict that is left from another run is not merged with this one's.
std::string job_id(const Trace& trace, const AnyModel& model, const JudgeOptions& options);

}  // namespace lockstep
