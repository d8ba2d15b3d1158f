#include "harness/trace/numerics.hpp"

#include "engine/model/json_file.hpp"

namespace lockstep {
namespace {

Json details_of(const Numerics& numerics) {
  Json json = {{"attention", numerics.eager_attention ? "eager" : "fused"},
               {"flush_to_zero", numerics.flush_to_zero},
               {"f16_activation_table", numerics.f16_activation_table},
               {"truncating_accumulator", numerics.truncating_accumulator},
               {"split_k", numerics.split_k}};
  if (const auto& mixed = numerics.cache.mixed) {
    json.update({{"cold_keys", info(mixed->keys).name},
                 {"cold_values", info(mixed->values).name},
                 {"cold_layers", mixed->layers}});
  }
  return json;
}

// Replay follows a mixed cache by its recorded events, so its other options do not matter.
CacheSpec read_cache(std::string_view name, const Json& json) {
  CacheSpec cache = parse_cache(name);
  if (!cache.mixed) return cache;
  cache.mixed->keys = parse_cold_type(field<std::string>(json, "cold_keys"));
  cache.mixed->values = parse_cold_type(field<std::string>(json, "cold_values"));
  cache.mixed->layers = field(json, "cold_layers", std::set<int>());
  return cache;
}

}  // namespace

std::string numerics_details(const Numerics& numerics) { return details_of(numerics).dump(); }

Numerics parse_numerics(std::string_view precision, std::string_view cache,
                        std::string_view details) {
  const Json json = parse_json_object(details.empty() ? "{}" : details);
  for (const auto& [key, value] : json.items()) {
    if (!details_of({.cache = parse_cache("mixed")}).contains(key))
      throw Error("unknown numerics setting '{}'", key);
  }
  const auto attention = field<std::string>(json, "attention", "eager");
  if (attention != "eager" && attention != "fused") {
    throw Error("attention is '{}'; it must be eager or fused", attention);
  }
  return {.precision = parse_precision(precision),
          .eager_attention = attention == "eager",
          .flush_to_zero = field(json, "flush_to_zero", false),
          .f16_activation_table = field(json, "f16_activation_table", false),
          .truncating_accumulator = field(json, "truncating_accumulator", false),
          .split_k = field<size_t>(json, "split_k", 1),
          .cache = read_cache(cache, json)};
}

}  // namespace lockstep
