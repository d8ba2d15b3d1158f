#include "harness/trace/identity.hpp"

#include "base/checksum.hpp"
#include "base/json_file.hpp"

namespace lockstep {
namespace {

constexpr size_t sampled_values = size_t{1} << 16;  // of each tensor

void describe_rope(Json& json, const std::string& prefix, const RopeConfig& rope) {
  json[prefix + "theta"] = as_written(rope.theta);
  if (rope.scaling == RopeScaling::None) {
    for (const float divisor : rope.divisors)
      json[prefix + "divisors"].push_back(as_written(divisor));
    return;
  }
  json[prefix + "scaling"] = name_of(rope.scaling);
  json[prefix + "scaling_factor"] = as_written(rope.factor);
  if (rope.scaling == RopeScaling::Linear) return;
  // The original context matters only through these two.
  const auto context = static_cast<float>(rope.original_context);
  json[prefix + "scaling_wavelengths"] = {as_written(context / rope.fast_turns),
                                          as_written(context / rope.slow_turns)};
  if (!rope.truncates) json[prefix + "scaling_truncates"] = false;
  if (rope.magnitude != 1) json[prefix + "scaling_magnitude"] = as_written(rope.magnitude);
}

void describe_features(Json& json, const ModelConfig& config) {
  for (const auto& [name, on] : {std::pair{"qkv_bias", config.qkv_bias},
                                 {"o_bias", config.o_bias},
                                 {"ffn_bias", config.ffn_bias},
                                 {"qk_norm", config.qk_norm},
                                 {"post_norms", config.post_norms},
                                 {"scales_embedding", config.scales_embedding}}) {
    if (on) json[name] = true;
  }
  for (const auto& [name, value] : {std::pair{"score_scale", config.score_scale.value_or(0)},
                                    {"score_cap", config.score_cap},
                                    {"logit_cap", config.logit_cap}}) {
    if (value != 0) json[name] = as_written(value);
  }
  if (config.unrotated > 0) json["rotated"] = config.rotated();
  if (config.windowed_layers.empty()) return;
  json["window"] = config.window;
  json["windowed_layers"] = config.windowed_layers;
  if (config.window_rope) describe_rope(json, "window_rope_", *config.window_rope);
}

Json parse_description(const std::string& architecture) {
  return parse_json_object(architecture.empty() ? "{}" : architecture);
}

}  // namespace

// A setting added here must be left out when it has its default, or every id would change.
std::string describe_architecture(const ModelConfig& config) {
  Json json = {{"layers", config.layers},
               {"hidden", config.hidden},
               {"ffn", config.ffn},
               {"heads", config.heads},
               {"kv_heads", config.kv_heads},
               {"head_dim", config.head_dim},
               {"vocab", config.vocab},
               {"norm_eps", as_written(config.norm_eps)},

               {"activation", name_of(config.activation)}};
  describe_rope(json, "rope_", config.rope);
  describe_features(json, config);
  return json.dump();
}

std::string architecture_id(const ModelConfig& config) {
  const std::string description = describe_architecture(config);
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(description)));
  return checksum.hex();
}

std::vector<double> canonical_row(const reference::CodedWeight& weight, const TensorSpec& spec,
                                  const ModelConfig& config, QkOrder order, size_t row) {
  if (spec.shape.size() == 2) return weight.row(stored_index(spec, config, order, row));
  const std::vector<double> stored = weight.row(0);
  std::vector<double> values(stored.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = stored[stored_index(spec, config, order, i)] +
                (spec.is_gain() ? config.storage.gain_offset : 0);
  }
  return values;
}

std::string weights_id(const ModelFiles& files,
                       const std::function<reference::CodedWeight(const TensorSpec&)>& weight_of) {
  Checksum checksum;
  for (const TensorSpec& spec : tensor_specs(files.config)) {
    const reference::CodedWeight weight = weight_of(spec);
    const size_t samples = std::clamp<size_t>(sampled_values / spec.cols(), 1, spec.rows());
    for (size_t sample = 0; sample < samples; ++sample) {
      const size_t row = sample * spec.rows() / samples;
      std::vector<float> values(spec.cols());
      // Adding 0 turns -0 into 0.
      std::ranges::transform(canonical_row(weight, spec, files.config, files.qk_order(), row),
                             values.begin(),
                             [](double value) { return static_cast<float>(value) + 0.0F; });
      checksum.add(std::as_bytes(std::span(values)));
    }
  }
  return checksum.hex();
}

std::optional<size_t> setting_of(const std::string& architecture, const std::string& key) {
  const auto value = field<size_t>(parse_description(architecture), key, 0);
  return value == 0 ? std::nullopt : std::optional(value);
}

size_t window_in(const std::string& architecture, int layer) {
  const Json json = parse_description(architecture);
  return field(json, "windowed_layers", std::set<int>()).contains(layer)
             ? field<size_t>(json, "window")
             : 0;
}

std::vector<SettingDifference> differing_settings(const std::string& architecture,
                                                  const std::string& other) {
  const Json mine = parse_description(architecture);
  const Json theirs = parse_description(other);
  Json all = mine;
  all.update(theirs);
  std::vector<SettingDifference> differences;
  for (const auto& [key, value] : all.items()) {
    const auto shown = [name = key](const Json& side) {
      return side.contains(name) ? side[name].dump() : "none";
    };
    if (shown(mine) != shown(theirs)) differences.push_back({key, shown(mine), shown(theirs)});
  }
  return differences;
}

std::string first_difference(const std::string& architecture, const std::string& other) {
  const auto differences = differing_settings(architecture, other);
  if (architecture.empty() || other.empty() || differences.empty()) return "their ids differ";
  return fmt::format("{} {} against {}", differences[0].name, differences[0].value,
                     differences[0].other);
}

}  // namespace lockstep
