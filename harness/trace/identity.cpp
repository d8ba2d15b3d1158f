#include "harness/trace/identity.hpp"

#include "engine/model/json_file.hpp"
#include "harness/support/checksum.hpp"
#include "reference/dequantize.hpp"

namespace lockstep {
namespace {

constexpr size_t sampled_values = size_t{1} << 16;  // of each tensor

}  // namespace

// A setting added here must be left out when it has its default, or every id would change.
std::string describe_architecture(const ModelConfig& config) {
  const Json json = {{"layers", config.layers},
                     {"hidden", config.hidden},
                     {"ffn", config.ffn},
                     {"heads", config.heads},
                     {"kv_heads", config.kv_heads},
                     {"head_dim", config.head_dim},
                     {"vocab", config.vocab},
                     {"norm_eps", as_written(config.norm_eps)},
                     {"rope_theta", as_written(config.rope_theta)},
                     {"activation", name_of(config.activation)}};
  return json.dump();
}

std::string architecture_id(const ModelConfig& config) {
  const std::string description = describe_architecture(config);
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(description)));
  return checksum.hex();
}

std::string weights_id(const Model& model) {
  Checksum checksum;
  for (const TensorSpec& spec : tensor_specs(model.config())) {
    const size_t samples = std::clamp<size_t>(sampled_values / spec.cols(), 1, spec.rows());
    for (size_t sample = 0; sample < samples; ++sample) {
      const size_t row =
          stored_row(spec, model.config(), model.qk_order(), sample * spec.rows() / samples);
      std::vector<float> values;
      values.reserve(spec.cols());
      for (const double value : reference::dequantize_row(model.weight(spec.id), row)) {
        values.push_back(static_cast<float>(value) + 0.0F);  // -0 becomes 0
      }
      checksum.add(std::as_bytes(std::span(values)));
    }
  }
  return checksum.hex();
}

std::optional<size_t> setting_of(const std::string& architecture, const std::string& key) {
  const Json json = parse_json_object(architecture.empty() ? "{}" : architecture);
  const auto value = field<size_t>(json, key, 0);
  return value == 0 ? std::nullopt : std::optional(value);
}

std::string first_difference(const std::string& architecture, const std::string& other) {
  if (architecture.empty() || other.empty()) return "their ids differ";
  const Json mine = parse_json_object(architecture);
  const Json theirs = parse_json_object(other);
  Json all = mine;
  all.update(theirs);
  for (const auto& [key, value] : all.items()) {
    const auto shown = [name = key](const Json& side) { return side.value(name, Json()).dump(); };
    if (shown(mine) != shown(theirs))
      return fmt::format("{} {} against {}", key, shown(mine), shown(theirs));
  }
  return "their ids differ";
}

}  // namespace lockstep
