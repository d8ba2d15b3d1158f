#pragma once

#include <functional>

#include "harness/run/job.hpp"

namespace lockstep {

// A smaller job that still fails, from which no single token can be removed and in which no two
// steps can be joined. `job` fails, and all its tokens are given. Its first `useful` rows are tried
// first.
Job shrink(Job job, size_t useful, const std::function<bool(const Job&)>& fails);

// The same for a fault that depends on sizes and not on ids: it only drops and shortens steps, and
// takes some tens of trials however long the job is.
Job shrink_steps(Job job, size_t useful, const std::function<bool(const Job&)>& fails);

}  // namespace lockstep
