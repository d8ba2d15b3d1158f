#include "engine/model/tensors.hpp"

#include <fmt/format.h>

namespace lockstep {
namespace {

void add_layer(std::vector<TensorSpec>& specs, const ModelConfig& c, int layer) {
  const auto add = [&](Role role, std::string_view gguf, std::string_view hf,
                       std::vector<size_t> shape) {
    specs.push_back({{role, layer},
                     fmt::format("blk.{}.{}", layer, gguf),
                     fmt::format("model.layers.{}.{}", layer, hf),
                     std::move(shape)});
  };
  add(Role::AttnNorm, "attn_norm.weight", "input_layernorm.weight", {c.hidden});
  add(Role::Q, "attn_q.weight", "self_attn.q_proj.weight", {c.q_width(), c.hidden});
  add(Role::K, "attn_k.weight", "self_attn.k_proj.weight", {c.kv_width(), c.hidden});
  add(Role::V, "attn_v.weight", "self_attn.v_proj.weight", {c.kv_width(), c.hidden});
  add(Role::O, "attn_output.weight", "self_attn.o_proj.weight", {c.hidden, c.q_width()});
  add(Role::FfnNorm, "ffn_norm.weight", "post_attention_layernorm.weight", {c.hidden});
  add(Role::Gate, "ffn_gate.weight", "mlp.gate_proj.weight", {c.ffn, c.hidden});
  add(Role::Up, "ffn_up.weight", "mlp.up_proj.weight", {c.ffn, c.hidden});
  add(Role::Down, "ffn_down.weight", "mlp.down_proj.weight", {c.hidden, c.ffn});
}

}  // namespace

std::vector<TensorSpec> tensor_specs(const ModelConfig& c) {
  std::vector<TensorSpec> specs;
  specs.push_back(
      {{Role::Embedding}, "token_embd.weight", "model.embed_tokens.weight", {c.vocab, c.hidden}});
  for (size_t layer = 0; layer < c.layers; ++layer) add_layer(specs, c, static_cast<int>(layer));
  specs.push_back({{Role::FinalNorm}, "output_norm.weight", "model.norm.weight", {c.hidden}});
  specs.push_back({{Role::Output}, "output.weight", "lm_head.weight", {c.vocab, c.hidden}});
  return specs;
}

QkOrder stored_qk_order(const ModelConfig& config, ModelFormat format) {
  return format == ModelFormat::Gguf && config.family == "llama" ? QkOrder::Interleaved
                                                                 : QkOrder::Halves;
}

size_t stored_row(const TensorSpec& spec, const ModelConfig& config, QkOrder order, size_t row) {
  if (order == QkOrder::Halves || !spec.follows_qk_order()) return row;
  const size_t within_head = row % config.head_dim;
  return row - within_head + interleaved_index(within_head, config.head_dim);
}

}  // namespace lockstep
