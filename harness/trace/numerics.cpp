#include "harness/trace/numerics.hpp"

#include "engine/model/json_file.hpp"

namespace lockstep {
namespace {

Json details_of(const Numerics& numerics) {
  return {{"attention", numerics.eager_attention ? "eager" : "fused"},
          {"flush_to_zero", numerics.flush_to_zero},
          {"f16_activation_table", numerics.f16_activation_table},
          {"truncating_accumulator", numerics.truncating_accumulator},
          {"split_k", numerics.split_k}};
}

}  // namespace

std::string numerics_details(const Numerics& numerics) { return details_of(numerics).dump(); }

Numerics parse_numerics(std::string_view precision, std::string_view details) {
  const Json json = parse_json_object(details.empty() ? "{}" : details);
  for (const auto& [key, value] : json.items()) {
    if (!details_of({}).contains(key)) throw Error("unknown numerics setting '{}'", key);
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
          .split_k = field<size_t>(json, "split_k", 1)};
}

}  // namespace lockstep
