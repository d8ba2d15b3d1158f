#pragma once

#include <string>

#include "engine/cache_spec.hpp"
#include "engine/precision.hpp"

namespace lockstep {

// How an engine rounds, which sets the noise that it is allowed. The defaults are for an engine
// that has said nothing.
struct Numerics {
  Precision precision = Precision::F32;
  bool eager_attention = true;  // scores are rounded to `precision`; fused kernels keep them in f32
  bool flush_to_zero = false;   // f16 subnormals become 0
  bool f16_activation_table = false;
  bool truncating_accumulator = false;  // tensor cores, or long sequential sums of one sign
  size_t split_k = 1;  // a dot product is the sum of this many parts, each rounded to `precision`
  CacheSpec cache = {};
};

// Everything but the precision and the cache's name, as the JSON that a trace stores.
std::string numerics_details(const Numerics& numerics);
Numerics parse_numerics(std::string_view precision, std::string_view cache,
                        std::string_view details);

}  // namespace lockstep
