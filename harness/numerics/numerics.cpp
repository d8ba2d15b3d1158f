#include "harness/numerics/numerics.hpp"

#include <ranges>

#include "base/json_file.hpp"

namespace lockstep {
namespace {

Json settings_in(std::string_view details) {
  return parse_json_object(details.empty() ? "{}" : details);
}

Json details_of(const Numerics& numerics) {
  Json json = {{"attention", numerics.eager_attention ? "eager" : "fused"},
               {"flush_to_zero", numerics.flush_to_zero},
               {"f16_activation_table", numerics.f16_activation_table},
               {"truncating_accumulator", numerics.truncating_accumulator},
               {"split_k", numerics.split_k}};
  if (numerics.ggml_kernels)
    json.update({{"ggml_kernels", true}, {"f16_value_sum", numerics.f16_value_sum}});
  if (numerics.stepwise_activation) json["stepwise_activation"] = true;
  if (numerics.ggml_gpu_kernels) json["ggml_gpu_kernels"] = true;
  if (numerics.value_cache) json["kv_values"] = info(*numerics.value_cache).name;
  if (numerics.activations) json["activations"] = numerics.activations_text();
  if (numerics.cache_scheme) json["kv_scheme"] = numerics.cache_scheme->text("token");
  if (numerics.weights) json["weights"] = numerics.weights->text("channel");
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

std::optional<reference::Scheme> read_scheme(const Json& json, const std::string& key) {
  if (!has_field(json, key)) return std::nullopt;
  return concerning(key, [&] { return reference::parse_scheme(field<std::string>(json, key)); });
}

std::optional<std::vector<reference::Scheme>> read_activations(const Json& json) {
  if (field<std::string>(json, "activations", "") == "none")
    return std::vector<reference::Scheme>();
  const auto scheme = read_scheme(json, "activations");
  return scheme ? std::optional(std::vector{*scheme}) : std::nullopt;
}

}  // namespace

const reference::SmallFloat* Numerics::narrow_type() const {
  if (precision == Precision::F16) return &reference::half_float;
  return precision == Precision::Bf16 ? &reference::brain_float : nullptr;
}

std::string Numerics::activations_text() const {
  if (!activations) return "";
  return activations->empty() ? "none" : activations->front().text("token");
}

const std::vector<Profile>& profiles() {
  static const std::vector<Profile> table = {
      {"eager", {}},
      {"fused", {.eager_attention = false}},
      {"tensor-cores", {.truncating_accumulator = true, .split_k = 8}},
      {"llama.cpp",
       {.ggml_kernels = true, .f16_value_sum = true, .cache = {WeightType::F16}},
       true},
      {"llama.cpp-gpu",
       {.ggml_kernels = true,
        .f16_value_sum = true,
        .ggml_gpu_kernels = true,
        .cache = {WeightType::F16}},
       true},
  };
  return table;
}

std::string numerics_details(const Numerics& numerics) { return details_of(numerics).dump(); }

Numerics parse_numerics(std::string_view precision, std::string_view cache,
                        std::string_view details) {
  const Json json = settings_in(details);
  const Json known = details_of({.stepwise_activation = true,
                                 .ggml_kernels = true,
                                 .ggml_gpu_kernels = true,
                                 .cache = parse_cache("mixed"),
                                 .value_cache = WeightType::F16,
                                 .activations = std::vector<reference::Scheme>(),
                                 .cache_scheme = reference::Scheme(),
                                 .weights = reference::Scheme()});
  for (const auto& [key, value] : json.items()) {
    if (known.contains(key)) continue;
    throw Error("unknown numerics setting '{}' (known: {})", key,
                fmt::join(known.get<std::map<std::string, Json>>() | std::views::keys, ", "));
  }
  const auto attention = field<std::string>(json, "attention", "eager");
  if (attention != "eager" && attention != "fused") {
    throw Error("attention is '{}'; it must be eager or fused", attention);
  }
  return {
      .precision = parse_precision(precision),
      .eager_attention = attention == "eager",
      .flush_to_zero = field(json, "flush_to_zero", false),
      .f16_activation_table = field(json, "f16_activation_table", false),
      .stepwise_activation = field(json, "stepwise_activation", false),
      .truncating_accumulator = field(json, "truncating_accumulator", false),
      .split_k = field<size_t>(json, "split_k", 1),
      .ggml_kernels = field(json, "ggml_kernels", false),
      .f16_value_sum = field(json, "f16_value_sum", false),
      .ggml_gpu_kernels = field(json, "ggml_gpu_kernels", false),
      .cache = read_cache(cache, json),
      .value_cache = has_field(json, "kv_values") && cache != "mixed"
                         ? std::optional(parse_cache(field<std::string>(json, "kv_values")).type)
                         : std::nullopt,
      .activations = read_activations(json),
      .cache_scheme = read_scheme(json, "kv_scheme"),
      .weights = read_scheme(json, "weights")};
}

void require_plausible(const Numerics& numerics) {
  constexpr size_t most_parts = 1024;
  if (numerics.value_cache && is_fp8(*numerics.value_cache))
    throw Error("kv_values cannot be FP8; --kv fp8 is for both keys and values");
  if (numerics.split_k > most_parts)
    throw Error("split_k is {}; a product is summed from at most {} parts", numerics.split_k,
                most_parts);
}

std::string overridden(std::string_view details, std::string_view by) {
  Json json = settings_in(details);
  json.update(settings_in(by));
  return json.dump();
}

void validate_settings(std::string_view details) {
  const std::string complete =
      overridden(numerics_details({.cache = parse_cache("mixed")}), details);
  for (const char* cache : {"f32", "mixed"})
    require_plausible(parse_numerics("f32", cache, complete));
}

std::string numerics_from_words(const std::vector<std::string>& words, std::string_view details) {
  Json json = settings_in(details);
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    const std::string value = equals == std::string::npos ? "true" : word.substr(equals + 1);
    json[replace_all(word.substr(0, equals), "-", "_")] =
        Json::accept(value) ? Json::parse(value) : Json(value);
  }
  const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  validate_settings(text);
  return text;
}

std::vector<std::string> widening_settings(std::string_view details, std::string_view except) {
  const Json json = settings_in(details);
  const Json stated = settings_in(except);
  std::vector<std::string> words;
  for (const auto& [key, value] : json.items()) {
    if (stated.contains(key)) continue;
    if (value == true) words.push_back(key);
    if (key == "split_k" && value > 1) words.push_back(fmt::format("{}={}", key, value.dump()));
    const bool names_a_type =
        key == "kv_values" || key == "kv_scheme" || key == "activations" || key == "weights";
    if (names_a_type && value.is_string() && value != "none")
      words.push_back(fmt::format("{}={}", key, value.get<std::string>()));
  }
  return words;
}

}  // namespace lockstep
