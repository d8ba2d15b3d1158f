#pragma once

#include <string_view>
#include <vector>

#include "model/config.hpp"

namespace lockstep {

// What a family's name implies and its files do not state. docs/development.md says how to add one.
struct Family {
  std::string_view name;  // Hugging Face's model_type
  std::string_view hf_class;
  std::string_view gguf_architecture;
  QkOrder gguf_order = QkOrder::Halves;
  // The settings that transformers assumes where config.json has none.
  std::string_view hf_defaults = "{}";

  Activation activation = Activation::Silu;
  bool qkv_bias = false;
  bool qk_norm = false;
  bool post_norms = false;
  bool scales_embedding = false;
  Storage hf_storage = {};

  // The optional features that it has. On another family their settings are refused.
  bool has_window = false;
  bool has_score_cap = false;
  bool has_logit_cap = false;
  bool has_partial_rotation = false;

  size_t window_period = 0;  // every so many layers, one has no window
  float window_theta = 0;    // the default RoPE base of windowed layers, if they have their own
  // GGUF omits the attention scale; the model with this many layers uses 1 / sqrt(hidden / heads).
  size_t layers_with_hidden_scale = 0;

  // What llama.cpp assumes where a GGUF file states nothing.
  size_t gguf_window = 0;
  float gguf_score_cap = 0;
  float gguf_logit_cap = 0;

  // Gemma reads only hidden_activation; some of its files also hold a hidden_act that is wrong.
  const char* hf_activation_key() const {
    return activation == Activation::GeluTanh ? "hidden_activation" : "hidden_act";
  }

  // A configuration with all that the family implies, and no sizes.
  ModelConfig base_config() const;
};

const std::vector<Family>& families();

// Both throw if there is none.
const Family& family_named(std::string_view model_type);
const Family& gguf_family(std::string_view architecture);

// Throws if the name of a setting belongs to a kind of model that Lockstep cannot run.
void refuse_other_kinds(std::string_view name);

}  // namespace lockstep
