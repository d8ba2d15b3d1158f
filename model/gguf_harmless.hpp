#pragma once

#include <algorithm>
#include <array>

#include "model/config.hpp"
#include "model/gguf_settings.hpp"

// GGUF settings that leave the logits of the supported families alone. Converters copy some from
// any config.json that has them, and a model that llama.cpp saves has every one that it knows.
namespace lockstep {

// `name` is the key without the architecture. In the tables, a final * stands for any ending.
inline bool is_harmless(std::string_view name, bool is_zero) {
  constexpr auto with_any_value = std::to_array<std::string_view>({
      // Descriptions of the file.
      "vocab_size",
      "tensor_data_layout",
      // What is done with the output, or with images.
      "pooling_type",
      "classifier.output_labels",
      "decoder_start_token_id",
      "vision.*",
      "mm.*",
      "mm_tokens_per_image",
      // llama.cpp reads these only for other architectures.
      "use_parallel_residual",
      "attention.layer_norm_epsilon",
      "router_logit_softcapping",
      "expert_group_scale",
      "token_shift_count",
  });
  constexpr auto off_at_zero = std::to_array<std::string_view>({
      // Changes to attention, to RoPE and to the residual stream.
      "attention.clamp_kqv",
      "attention.max_alibi_bias",
      "attention.relative_buckets_count",
      "attention.output_scale",
      "attention.value_scale",
      "attention.temperature_*",
      "attention.group_norm_*",
      "attention.shared_kv_layers",
      "rope.dimension_sections",
      "rope.scaling.yarn_log_multiplier",
      "rope.scaling.alpha",
      "embedding_scale",
      "residual_scale",
      "logit_scale",
      "swin_norm",
      "swiglu_clamp_*",
      "xielu.*",
      // Experts and latent attention.
      "expert*",
      "moe_*",
      "leading_dense_block_count",
      "interleave_moe_layer_step",
      "attention.q_lora_rank",
      "attention.kv_lora_rank",
      "attention.key_length_mla",
      "attention.value_length_mla",
      "attention.indexer.*",
      // Recurrent layers.
      "ssm.*",
      "kda.*",
      "wkv.*",
      "shortconv.*",
      "time_mix_extra_dim",
      "time_decay_extra_dim",
      "rescale_every_n_layers",
      "attention.decay_lora_rank",
      "attention.iclr_lora_rank",
      "attention.gate_lora_rank",
      "attention.value_residual_mix_lora_rank",
      // Further layers.
      "nextn_predict_layers",
      "n_deepstack_layers",
      "decoder_block_count",
      "dense_2_*",
      "dense_3_*",
      "posnet.*",
      "convnext.*",
  });
  const auto matches = [&](std::string_view entry) {
    return entry.ends_with('*') ? name.starts_with(entry.substr(0, entry.size() - 1))
                                : name == entry;
  };
  return std::ranges::any_of(with_any_value, matches) ||
         (is_zero && std::ranges::any_of(off_at_zero, matches));
}

// These are harmless while they agree with the sizes that were read.
inline void ignore_repeated_sizes(GgufSettings& settings, const ModelConfig& config) {
  for (const auto& [name, size] : {std::pair{"attention.head_dim", config.head_dim},
                                   {"attention.key_length_swa", config.head_dim},
                                   {"attention.value_length_swa", config.head_dim},
                                   {"rope.dimension_count_swa", config.rotated()},
                                   {"embedding_length_out", config.hidden}}) {
    settings.ignore_if(name, static_cast<double>(size));
  }
}

}  // namespace lockstep
