#pragma once

#include "harness/run/runner.hpp"
#include "reports/benchmark.hpp"

namespace lockstep {

struct BenchPlan {
  size_t prefill = 256;  // tokens in one call; 0 leaves it out
  size_t decode = 32;    // tokens, one at a time; likewise
  size_t depth = 0;      // tokens that the cache holds before either
  size_t repeats = 5;

  size_t context() const { return depth + std::max(prefill, decode); }
  engine::SessionLimits limits(const CacheSpec& cache) const;
};

// Times an optimised backend on seeded tokens, with nothing recorded, after a run to warm up.
reports::Benchmark bench(const Model& model, const RunSpec& spec, const BenchPlan& plan);

}  // namespace lockstep
