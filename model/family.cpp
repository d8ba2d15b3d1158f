#include "model/family.hpp"

#include <array>

#include "base/named.hpp"

namespace lockstep {

const std::vector<Family>& families() {
  static const std::vector<Family> table = {
      {.name = "llama",
       .hf_class = "LlamaForCausalLM",
       .gguf_architecture = "llama",
       .gguf_order = QkOrder::Interleaved},
      {.name = "mistral",
       .hf_class = "MistralForCausalLM",
       .gguf_architecture = "llama",
       .gguf_order = QkOrder::Interleaved,
       .hf_defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096})",
       .has_window = true},
      {.name = "qwen2",
       .hf_class = "Qwen2ForCausalLM",
       .gguf_architecture = "qwen2",
       .hf_defaults =
           R"({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})",
       .qkv_bias = true,
       .has_window = true},
      {.name = "qwen3",
       .hf_class = "Qwen3ForCausalLM",
       .gguf_architecture = "qwen3",
       .hf_defaults = R"({"head_dim": 128, "use_sliding_window": false, "sliding_window": 4096,
                          "max_window_layers": 28})",
       .qk_norm = true,
       .has_window = true},
      {.name = "gemma2",
       .hf_class = "Gemma2ForCausalLM",
       .gguf_architecture = "gemma2",
       .hf_defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
                          "sliding_window": 4096, "attn_logit_softcapping": 50,
                          "final_logit_softcapping": 30, "tie_word_embeddings": true})",
       .activation = Activation::GeluTanh,
       .post_norms = true,
       .scales_embedding = true,
       .hf_storage = {.gain_offset = 1},
       .has_window = true,
       .has_score_cap = true,
       .has_logit_cap = true,
       .window_period = 2,
       .layers_with_hidden_scale = 46,
       .gguf_window = 4096,
       .gguf_score_cap = 50,
       .gguf_logit_cap = 30},
      {.name = "gemma3_text",
       .hf_class = "Gemma3ForCausalLM",
       .gguf_architecture = "gemma3",
       .hf_defaults = R"({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                          "query_pre_attn_scalar": 256, "vocab_size": 262208, "rope_theta": 1e6,
                          "sliding_window": 4096, "max_position_embeddings": 131072,
                          "tie_word_embeddings": true})",
       .activation = Activation::GeluTanh,
       .qk_norm = true,
       .post_norms = true,
       .scales_embedding = true,
       .hf_storage = {.gain_offset = 1},
       .has_window = true,
       .has_logit_cap = true,
       .window_period = 6,
       .window_theta = 10000,
       .layers_with_hidden_scale = 62},
      {.name = "phi3",
       .hf_class = "Phi3ForCausalLM",
       .gguf_architecture = "phi3",
       .hf_defaults = R"({"rms_norm_eps": 1e-5})",
       .hf_storage = {.fused_qkv = true, .fused_gate_up = true},
       .has_window = true,
       .has_partial_rotation = true},
  };
  return table;
}

ModelConfig Family::base_config() const {
  ModelConfig config;
  config.family = name;
  config.activation = activation;
  config.qkv_bias = qkv_bias;
  config.qk_norm = qk_norm;
  config.post_norms = post_norms;
  config.scales_embedding = scales_embedding;
  if (window_theta > 0) config.window_rope = {window_theta};
  return config;
}

const Family& family_named(std::string_view model_type) {
  return require_named(families(), model_type, "model_type");
}

const Family& gguf_family(std::string_view architecture) {
  std::set<std::string_view> known;
  for (const Family& family : families()) {
    if (family.gguf_architecture == architecture) return family;
    known.insert(family.gguf_architecture);
  }
  throw Unsupported("architecture '{}' is not supported (supported: {})", architecture,
                    fmt::join(known, ", "));
}

void refuse_other_kinds(std::string_view name) {
  constexpr auto marks = std::to_array<Choice<std::string_view>>({
      {"kv_lora_rank", "latent attention is"},
      {"expert", "mixtures of experts are"},
      {"mamba", "state-space models are"},
      {"ssm", "state-space models are"},
      {"state_size", "state-space models are"},
  });
  for (const auto& [mark, kind] : marks) {
    if (name.find(mark) != std::string_view::npos)
      throw Unsupported("{} not supported ('{}')", kind, name);
  }
}

}  // namespace lockstep
