#include "harness/conversion/tensor_roles.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"

namespace lockstep {
namespace {

struct TensorRole {
  std::string_view name;
  std::string_view words;       // any of them is the last of a module's path
  std::string_view parts = {};  // the roles that are fused into it
};

constexpr auto tensor_roles = std::to_array<TensorRole>({
    {"q", "query q_proj q_b_proj q_norm q_layernorm attn_q attn_q_b attn_q_norm"},
    {"k", "key k_proj k_norm k_layernorm attn_k attn_k_norm"},
    {"v", "value v_proj attn_v"},
    {"qkv", "qkv_proj query_key_value c_attn Wqkv in_proj_qkvz attn_qkv", "q k v"},
    {"o", "o_proj attn_output attn_out"},
    {"gate", "gate_proj ffn_gate ffn_gate_exps ffn_gate_shexp"},
    {"up", "up_proj ffn_up ffn_up_exps ffn_up_shexp"},
    {"down", "down_proj ffn_down ffn_down_exps ffn_down_shexp"},
    {"first norm", "input_layernorm ln_1 attn_norm layer_norm1 ln1 attn_output_norm"},
    {"later norm",
     "post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm ln_2 ffn_norm "
     "post_attention_norm post_ffw_norm layer_norm2 ln2 layer_output_norm"},
    {"embedding", "embed_tokens wte word_embeddings token_embd"},
    {"output", "lm_head output"},
});

const TensorRole* role_of(std::string_view name) {
  for (const std::string_view ending : {".weight", ".bias", "_bias"}) {
    if (name.ends_with(ending)) name.remove_suffix(ending.size());
  }
  std::string_view word = name.substr(name.rfind('.') + 1);
  if (name.ends_with("output.LayerNorm"))  // BERT's two have one name
    word = name.ends_with("attention.output.LayerNorm") ? "ln_1" : "ln_2";
  const auto found = std::ranges::find_if(
      tensor_roles, [&](const TensorRole& role) { return is_among(word, role.words); });
  return found == tensor_roles.end() ? nullptr : &*found;
}

}  // namespace

std::string_view role_in_name(std::string_view name) {
  const TensorRole* role = role_of(name);
  return role != nullptr ? role->name : "";
}

bool may_hold(std::string_view name_in_gguf, std::string_view name_in_source) {
  const TensorRole* stored = role_of(name_in_gguf);
  const TensorRole* source = role_of(name_in_source);
  return stored == nullptr || source == nullptr || stored == source ||
         is_among(source->name, stored->parts) || is_among(stored->name, source->parts);
}

}  // namespace lockstep
