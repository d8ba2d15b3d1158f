#include "model/cache_spec.hpp"

#include "base/named.hpp"

namespace lockstep {

CacheSpec parse_cache(std::string_view name) {
  using enum WeightType;
  const auto caches = std::to_array<Choice<CacheSpec>>({{"f32", {F32}},
                                                        {"f16", {F16}},
                                                        {"bf16", {BF16}},
                                                        {"q8_0", {Q8_0}},
                                                        {"q4_0", {Q4_0}},
                                                        {"fp8", {FP8}},
                                                        {"fp8_e5m2", {FP8_E5M2}},
                                                        {"mixed", {F16, MixedCache{}}}});
  return require_named(caches, name, "cache type").value;
}

WeightType parse_cold_type(std::string_view name) {
  constexpr std::array types = {info(WeightType::F16), info(WeightType::Q8_0),
                                info(WeightType::Q4_0)};
  return require_named(types, name, "type for old tokens").type;
}

void CacheSpec::validate(size_t kv_width, size_t layers) const {
  for (const WeightType stored : {type, mixed ? mixed->keys : type, mixed ? mixed->values : type}) {
    if (kv_width % info(stored).block_values == 0) continue;
    throw Error("a {} cache needs keys in blocks of {}, and this model's have {} values",
                info(stored).name, info(stored).block_values, kv_width);
  }
  if (!mixed) return;
  constexpr size_t largest_group = 1U << 16;
  if (mixed->group == 0 || mixed->group > largest_group)
    throw Error("the cache's group must be 1 to {} tokens", largest_group);
  if (!mixed->layers.empty() && static_cast<size_t>(*mixed->layers.rbegin()) >= layers) {
    throw Error("the cache's layers include {}, but the last is {}", *mixed->layers.rbegin(),
                layers - 1);
  }
}

}  // namespace lockstep
