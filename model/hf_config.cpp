#include "model/hf_config.hpp"

#include <cmath>

#include "base/json_file.hpp"
#include "base/named.hpp"
#include "model/family.hpp"

namespace lockstep {
namespace {

bool is_on(const Json& json, const std::string& key) {
  return has_field(json, key) && json[key] != false && json[key] != 0;
}

void refuse_unless(bool implemented, const Json& json, const std::string& key) {
  if (!implemented && is_on(json, key)) {
    throw Unsupported("setting '{}' is not supported for {}", key,
                      field<std::string>(json, "model_type"));
  }
}

// config.json holds many keys that do not touch the arithmetic, so those that do are listed.
void refuse_unimplemented(const Json& json, const Family& family) {
  for (const auto* key :
       {"rope_interleaved", "rope_traditional", "clip_qkv", "alibi", "use_bidirectional_attention",
        "dual_chunk_attention_config", "per_layer_config"}) {
    refuse_unless(false, json, key);
  }
  if (!field(json, "is_causal", true)) throw Unsupported("'is_causal' cannot be false");
  refuse_unless(family.has_window, json, "sliding_window");
  refuse_unless(family.has_score_cap, json, "attn_logit_softcapping");
  refuse_unless(family.has_logit_cap, json, "final_logit_softcapping");
  refuse_unless(family.layers_with_hidden_scale > 0, json, "query_pre_attn_scalar");
  // Phi-3 ships a copy of the class that transformers has; any other class may compute anything.
  const auto own_class =
      field<std::string>(field(json, "auto_map", Json::object()), "AutoModelForCausalLM", "");
  if (!own_class.empty() && !own_class.ends_with(fmt::format(".{}", family.hf_class))) {
    throw Unsupported("a model with code of its own (auto_map: {}) is not supported", own_class);
  }
}

void read_yarn(const Json& parameters, size_t context, RopeConfig& rope) {
  rope.original_context = field(parameters, "original_max_position_embeddings", context);
  rope.factor = field(parameters, "factor",
                      static_cast<float>(context) / static_cast<float>(rope.original_context));
  rope.slow_turns = field(parameters, "beta_slow", 1.0F);
  rope.fast_turns = field(parameters, "beta_fast", 32.0F);
  rope.truncates = field(parameters, "truncate", true);
  double magnitude = yarn_magnitude(rope.factor);
  if (is_on(parameters, "mscale") && is_on(parameters, "mscale_all_dim")) {
    magnitude = yarn_magnitude(rope.factor, field<double>(parameters, "mscale")) /
                yarn_magnitude(rope.factor, field<double>(parameters, "mscale_all_dim"));
  }
  rope.magnitude = field(parameters, "attention_factor", static_cast<float>(magnitude));
}

RopeConfig read_rope_parameters(const Json& parameters, float theta, size_t context) {
  for (const auto* key : {"mrope_section", "llama_4_scaling_beta", "alpha"}) {
    if (is_on(parameters, key)) throw Unsupported("RoPE setting '{}' is not supported", key);
  }
  RopeConfig rope{field(parameters, "rope_theta", theta)};
  // Early Phi-3 files call longrope "su" or "yarn".
  const auto type =
      field(parameters, "rope_type", field<std::string>(parameters, "type", "default"));
  rope.scaling = parse_rope_scaling(has_field(parameters, "long_factor") ? "longrope" : type);
  if (rope.scaling == RopeScaling::Yarn) {
    read_yarn(parameters, context, rope);
  } else if (rope.scaling != RopeScaling::None) {
    rope.factor = field<float>(parameters, "factor");
  }
  if (rope.scaling == RopeScaling::Llama3) {
    rope.original_context = field<size_t>(parameters, "original_max_position_embeddings");
    rope.slow_turns = field<float>(parameters, "low_freq_factor");
    rope.fast_turns = field<float>(parameters, "high_freq_factor");
  }
  return rope.factor == 1 && rope.magnitude == 1 ? RopeConfig{rope.theta} : rope;
}

// transformers 4 writes rope_theta and rope_scaling. transformers 5 writes rope_parameters, with a
// set for each kind of layer where they differ.
void read_rope(const Json& json, const Family& family, ModelConfig& config) {
  const Json all = field(json, "rope_parameters", Json::object());
  Json parameters = field(all, "full_attention", all);
  parameters.update(field(json, "rope_scaling", Json::object()));
  config.rope =
      read_rope_parameters(parameters, field(json, "rope_theta", 10000.0F), config.context);
  if (config.window_rope || has_field(all, "sliding_attention")) {
    const float theta =
        field(json, "rope_local_base_freq", config.window_rope.value_or(config.rope).theta);
    config.window_rope = read_rope_parameters(field(all, "sliding_attention", Json::object()),
                                              theta, config.context);
  }
  const double share =
      field(parameters, "partial_rotary_factor", field(json, "partial_rotary_factor", 1.0));
  if (share != 1 && (!family.has_partial_rotation || share <= 0 || share > 1)) {
    throw Unsupported("a partial_rotary_factor of {} is not supported for {}", share, family.name);
  }
  config.set_rotated(static_cast<size_t>(static_cast<double>(config.head_dim) * share));
}

void read_window(const Json& json, const Family& family, ModelConfig& config) {
  const size_t window =
      field(json, "use_sliding_window", true) ? field<size_t>(json, "sliding_window", 0) : 0;
  if (!has_field(json, "layer_types")) {
    config.set_window(window, field(json, "sliding_window_pattern", family.window_period));
    const auto first = field<size_t>(json, "max_window_layers", 0);
    std::erase_if(config.windowed_layers,
                  [&](int layer) { return static_cast<size_t>(layer) < first; });
    return;
  }
  const auto types = field<std::vector<std::string>>(json, "layer_types");
  if (types.size() != config.layers)
    throw Error("'layer_types' has {} entries for {} layers", types.size(), config.layers);
  config.set_window(window, 0);
  for (size_t layer = 0; layer < types.size(); ++layer) {
    if (types[layer] == "sliding_attention") continue;
    if (types[layer] != "full_attention")
      throw Unsupported("layer type '{}' is not supported", types[layer]);
    config.windowed_layers.erase(static_cast<int>(layer));
  }
}

// The language model's settings, over its family's defaults.
Json text_settings(Json json) {
  if (field<std::string>(json, "model_type") == "gemma3") {
    json = field<Json>(json, "text_config");
    json["model_type"] = "gemma3_text";
  }
  const auto type = field<std::string>(json, "model_type");
  if (find_named(families(), type) == nullptr) {
    for (const auto& [key, value] : json.items()) {
      if (is_on(json, key))
        concerning(fmt::format("model_type '{}'", type),
                   [name = key] { refuse_other_kinds(name); });
    }
  }
  Json settings = Json::parse(family_named(type).hf_defaults);
  settings.update(json);
  return settings;
}

}  // namespace

std::string arithmetic_settings(std::string_view config) {
  Json json = parse_python_json(config);
  for (const char* key : {"transformers_version", "_name_or_path", "dtype", "torch_dtype",
                          "use_cache", "quantization_config", "quantization"})
    json.erase(key);
  return json.dump();
}

ModelConfig read_hf_config(const std::filesystem::path& file) {
  const Json json = text_settings(read_python_json(file));
  const Family& family = family_named(field<std::string>(json, "model_type"));
  refuse_unimplemented(json, family);

  ModelConfig config = family.base_config();
  config.storage = family.hf_storage;
  config.layers = field<size_t>(json, "num_hidden_layers");
  config.hidden = field<size_t>(json, "hidden_size");
  config.ffn = field<size_t>(json, "intermediate_size");
  config.heads = field<size_t>(json, "num_attention_heads");
  config.kv_heads = field(json, "num_key_value_heads", config.heads);
  config.head_dim = field(json, "head_dim", config.hidden / std::max<size_t>(config.heads, 1));
  config.vocab = field<size_t>(json, "vocab_size");
  config.context = field<size_t>(json, "max_position_embeddings", 0);
  config.norm_eps = field(json, "rms_norm_eps", 1e-6F);
  config.tied_output = field(json, "tie_word_embeddings", false);
  config.activation = parse_activation(
      field(json, family.hf_activation_key(), std::string(name_of(family.activation))));

  config.o_bias = !family.qkv_bias && field(json, "attention_bias", false);
  config.qkv_bias = family.qkv_bias || config.o_bias;
  config.ffn_bias = field(json, "mlp_bias", false);
  config.score_cap = field(json, "attn_logit_softcapping", 0.0F);
  config.logit_cap = field(json, "final_logit_softcapping", 0.0F);
  config.set_score_scale(
      1 / std::sqrt(field(json, "query_pre_attn_scalar", static_cast<double>(config.head_dim))));
  read_rope(json, family, config);
  read_window(json, family, config);
  return config;
}

}  // namespace lockstep
