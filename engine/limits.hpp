#pragma once

#include "model/cache_spec.hpp"

namespace lockstep::engine {

struct SessionLimits {
  size_t context = 0;              // tokens in one sequence
  size_t step_rows = 0;            // a longer batch is split
  bool attention_weights = false;  // room for an observer to see scores and probabilities
  size_t sequences = 1;
  CacheSpec cache = {};
  bool poisons_cache = false;  // unused slots hold NaN, so that reading one shows
};

}  // namespace lockstep::engine
