#pragma once

#include "harness/run/runner.hpp"
#include "reports/cache_report.hpp"

namespace lockstep {

// Runs the job with an f32 cache and with each of `caches`, and measures what each saves and costs.
reports::CacheReport measure_cache_costs(const Model& model, RunSpec spec, const Job& job,
                                         const std::vector<CacheSpec>& caches);

}  // namespace lockstep
