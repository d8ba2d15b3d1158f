#pragma once

#include <set>
#include <string_view>

#include "model/config.hpp"
#include "model/weight.hpp"

namespace lockstep {

// A cache that keeps recent ("hot") tokens in f16 and quantises older ("cold") ones.
struct MixedCache {
  size_t window = 32;     // the latest tokens, which stay hot
  size_t threshold = 64;  // nothing is quantised in a shorter sequence
  size_t group = 32;      // tokens that are quantised together
  WeightType keys = WeightType::Q8_0;
  WeightType values = WeightType::Q4_0;
  std::set<int> layers = {};  // empty for all; the others stay in f16
  size_t budget = 0;          // bytes; past 80% of it the window shrinks. 0 is no budget.

  bool applies_to(int layer) const { return layers.empty() || layers.contains(layer); }
};

struct CacheSpec {
  WeightType type = WeightType::F32;  // in a mixed cache, of the hot tokens
  std::optional<MixedCache> mixed = {};

  std::string_view name() const { return mixed ? "mixed" : info(type).name; }
  bool is_exact() const { return type == WeightType::F32; }

  // Throws unless this model's keys and values can be stored so.
  void validate(size_t kv_width, size_t layers) const;
  void validate(const ModelConfig& config) const { validate(config.kv_width(), config.layers); }
};

// f32, f16, bf16, q8_0, q4_0, fp8, fp8_e5m2 or mixed.
CacheSpec parse_cache(std::string_view name);
// The type of cold tokens: f16, q8_0 or q4_0.
WeightType parse_cold_type(std::string_view name);

}  // namespace lockstep
