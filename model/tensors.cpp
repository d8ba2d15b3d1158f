#include "model/tensors.hpp"

#include <fmt/format.h>

#include <utility>

#include "model/family.hpp"

namespace lockstep {
namespace {

struct Names {
  std::string_view gguf;
  std::string_view hf;
};

struct Output {
  Role role;
  Names names;
  size_t width;
};

class LayerSpecs {
 public:
  LayerSpecs(std::vector<TensorSpec>& specs, int layer) : specs_(specs), layer_(layer) {}

  void gain(Role role, Names names, size_t width) { add({role, layer_}, names, {width}); }

  // Projections of one input. With `fused` they share one tensor of that name.
  void project(size_t inputs, const std::vector<Output>& outputs, bool has_bias,
               std::optional<Names> fused = {}) {
    size_t total = 0;
    for (const Output& output : outputs) total += output.width;
    for (const bool bias : has_bias ? std::vector{false, true} : std::vector{false}) {
      size_t first = 0;
      for (const auto& [role, names, width] : outputs) {
        add({role, layer_, bias}, fused.value_or(names),
            bias ? std::vector{width} : std::vector{width, inputs});
        if (!fused) continue;
        specs_.back().first = std::exchange(first, first + width);
        specs_.back().stored_extent = total;
      }
    }
  }

 private:
  void add(TensorId id, Names names, std::vector<size_t> shape) {
    const char* part = id.bias ? "bias" : "weight";
    specs_.push_back({id, fmt::format("blk.{}.{}.{}", layer_, names.gguf, part),
                      fmt::format("model.layers.{}.{}.{}", layer_, names.hf, part),
                      std::move(shape)});
  }

  std::vector<TensorSpec>& specs_;
  int layer_;
};

void add_layer(std::vector<TensorSpec>& specs, const ModelConfig& c, int index) {
  const auto fused_if = [](bool fused, Names names) {
    return fused ? std::optional(names) : std::nullopt;
  };
  LayerSpecs layer(specs, index);
  layer.gain(Role::AttnNorm, {"attn_norm", "input_layernorm"}, c.hidden);
  layer.project(c.hidden,
                {{Role::Q, {"attn_q", "self_attn.q_proj"}, c.q_width()},
                 {Role::K, {"attn_k", "self_attn.k_proj"}, c.kv_width()},
                 {Role::V, {"attn_v", "self_attn.v_proj"}, c.kv_width()}},
                c.qkv_bias, fused_if(c.storage.fused_qkv, {"attn_qkv", "self_attn.qkv_proj"}));
  if (c.qk_norm) {
    layer.gain(Role::QNorm, {"attn_q_norm", "self_attn.q_norm"}, c.head_dim);
    layer.gain(Role::KNorm, {"attn_k_norm", "self_attn.k_norm"}, c.head_dim);
  }
  layer.project(c.q_width(), {{Role::O, {"attn_output", "self_attn.o_proj"}, c.hidden}}, c.o_bias);
  // Hugging Face's "post_attention_layernorm" is a post-norm only in a model that has post-norms.
  if (c.post_norms)
    layer.gain(Role::AttnPostNorm, {"post_attention_norm", "post_attention_layernorm"}, c.hidden);
  layer.gain(Role::FfnNorm,
             {"ffn_norm", c.post_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm"},
             c.hidden);
  layer.project(c.hidden,
                {{Role::Gate, {"ffn_gate", "mlp.gate_proj"}, c.ffn},
                 {Role::Up, {"ffn_up", "mlp.up_proj"}, c.ffn}},
                c.ffn_bias, fused_if(c.storage.fused_gate_up, {"ffn_up", "mlp.gate_up_proj"}));
  layer.project(c.ffn, {{Role::Down, {"ffn_down", "mlp.down_proj"}, c.hidden}}, c.ffn_bias);
  if (c.post_norms)
    layer.gain(Role::FfnPostNorm, {"post_ffw_norm", "post_feedforward_layernorm"}, c.hidden);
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
  return format == ModelFormat::Gguf ? family_named(config.family).gguf_order : QkOrder::Halves;
}

size_t stored_index(const TensorSpec& spec, const ModelConfig& config, QkOrder order,
                    size_t index) {
  if (order == QkOrder::Halves || !spec.follows_qk_order()) return index;
  const size_t within_head = index % config.head_dim;
  return index - within_head + interleaved_index(within_head, config.head_dim);
}

}  // namespace lockstep
