#include "engine/model/json_file.hpp"
#include "engine/model/model.hpp"
#include "engine/model/safetensors.hpp"
#include "engine/model/tokenizer/readers.hpp"

namespace lockstep {
namespace {

// config.json holds many keys that do not touch the arithmetic, so those that do are listed.
void refuse_unimplemented(const Json& json) {
  for (const auto* key :
       {"attention_bias", "mlp_bias", "sliding_window", "quantization_config", "quantization",
        "rope_interleaved", "rope_traditional", "attn_logit_softcapping", "final_logit_softcapping",
        "clip_qkv", "num_local_experts", "num_experts", "kv_lora_rank", "alibi"}) {
    if (has_field(json, key) && json[key] != false && json[key] != 0) {
      throw Error("setting '{}' is not supported", key);
    }
  }
  if (has_field(json, "auto_map") && json["auto_map"].contains("AutoModelForCausalLM")) {
    throw Error("models with code of their own (auto_map) are not supported");
  }
}

// transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
void read_rope(const Json& json, ModelConfig& config) {
  const Json rope = field(json, "rope_scaling", field(json, "rope_parameters", Json::object()));
  const auto scaling = field(rope, "rope_type", field<std::string>(rope, "type", "default"));
  if (scaling != "default") throw Error("rope_scaling '{}' is not supported", scaling);
  config.rope_theta = field(rope, "rope_theta", field(json, "rope_theta", 10000.0F));
  if (field(rope, "partial_rotary_factor", field(json, "partial_rotary_factor", 1.0)) != 1) {
    throw Error("setting 'partial_rotary_factor' is not supported");
  }
}

ModelConfig read_config(const Json& json) {
  ModelConfig config;
  config.family = field<std::string>(json, "model_type");
  if (config.family != "llama") {
    throw Error("model_type '{}' is not supported (supported: llama)", config.family);
  }
  refuse_unimplemented(json);
  config.layers = field<size_t>(json, "num_hidden_layers");
  config.hidden = field<size_t>(json, "hidden_size");
  config.ffn = field<size_t>(json, "intermediate_size");
  config.heads = field<size_t>(json, "num_attention_heads");
  config.kv_heads = field(json, "num_key_value_heads", config.heads);
  config.head_dim = field(json, "head_dim", config.hidden / std::max<size_t>(config.heads, 1));
  config.vocab = field<size_t>(json, "vocab_size");
  config.context = field<size_t>(json, "max_position_embeddings", 0);
  config.norm_eps = field(json, "rms_norm_eps", 1e-6F);
  config.activation = parse_activation(field<std::string>(json, "hidden_act", "silu"));
  config.tied_output = field(json, "tie_word_embeddings", false);
  read_rope(json, config);
  return config;
}

}  // namespace

ModelFiles read_hf_model(const std::filesystem::path& folder) {
  ModelFiles files;
  files.format = ModelFormat::HuggingFace;
  files.config = concerning("config.json",
                            [&] { return read_config(read_json_object(folder / "config.json")); });
  files.store = read_safetensors_folder(folder);
  files.read_tokenizer = [folder] {
    return concerning("tokenizer.json",
                      [&] { return read_tokenizer_json(folder / "tokenizer.json"); });
  };
  return files;
}

}  // namespace lockstep
