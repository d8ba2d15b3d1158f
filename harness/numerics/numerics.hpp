#pragma once

#include <string>

#include "harness/numerics/ggml_device.hpp"
#include "model/cache_spec.hpp"
#include "model/precision.hpp"
#include "reference/codecs/scheme.hpp"

namespace lockstep {

// How an engine rounds, which sets the noise that it is allowed. The defaults are for an engine
// that has said nothing.
struct Numerics {
  Precision precision = Precision::F32;
  bool eager_attention = true;  // scores are rounded to `precision`; fused kernels keep them in f32
  bool flush_to_zero = false;   // f16 subnormals become 0
  bool f16_activation_table = false;
  bool stepwise_activation = false;     // each step inside GELU is rounded to `precision`
  bool truncating_accumulator = false;  // tensor cores, or long sequential sums of one sign
  size_t split_k = 1;  // a dot product is the sum of this many parts, each rounded to `precision`
  bool ggml_kernels = false;      // the rules of llama_cpp.hpp apply
  bool f16_value_sum = false;     // with those, flash attention in a small step adds up V in f16
  bool ggml_gpu_kernels = false;  // and so do those of its GPU backends
  GgmlDevice ggml_device = {};    // which of them; no setting, since the trace tells it
  CacheSpec cache = {};
  std::optional<WeightType> value_cache = {};  // if values are stored otherwise than keys
  // How it quantises. These override a checkpoint's schemes, and an empty list means not at all.
  std::optional<std::vector<reference::Scheme>> activations = {};
  std::optional<reference::Scheme> cache_scheme = {};
  std::optional<reference::Scheme> weights = {};  // as it loads them

  WeightType value_type() const { return value_cache.value_or(cache.type); }
  bool has_schemes() const {
    return (activations && !activations->empty()) || cache_scheme || weights;
  }
  // The 16-bit type that it computes in, or null.
  const reference::SmallFloat* narrow_type() const;
  std::string activations_text() const;
};

// A named set of numerics. What it leaves open comes from the trace.
struct Profile {
  std::string_view name;
  Numerics numerics;  // its cache stands in for one that the trace does not state
  bool sets_precision = false;
};

const std::vector<Profile>& profiles();

// Everything but the precision and the cache's name, as the JSON that a trace stores.
std::string numerics_details(const Numerics& numerics);
Numerics parse_numerics(std::string_view precision, std::string_view cache,
                        std::string_view details);
// Throws on settings that no engine has, and that would let anything pass.
void require_plausible(const Numerics& numerics);

// The rest works on such JSON. Empty text holds no settings.

std::string overridden(std::string_view details, std::string_view by);
// Throws on a setting that is unknown or has an impossible value.
void validate_settings(std::string_view details);
// Adds words such as "flush_to_zero" and "split_k=8" to `details`, and validates them.
std::string numerics_from_words(const std::vector<std::string>& words,
                                std::string_view details = "");
// As such words, the settings that allow more error than the defaults and are not among `except`.
std::vector<std::string> widening_settings(std::string_view details, std::string_view except = "");

}  // namespace lockstep
