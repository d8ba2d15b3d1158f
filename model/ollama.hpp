#pragma once

#include <algorithm>

#include "model/gguf_settings.hpp"

// Ollama has a converter of its own, which leaves out settings that Ollama supplies as it loads.
namespace lockstep {

// llama.cpp's converter writes none of these keys, and always writes the epsilon.
inline bool is_ollama_gemma3(const GgufMetadata& metadata) {
  if (metadata.text("general.architecture") != "gemma3") return false;
  const auto is_ollamas = [](const std::string& key) {
    return key.starts_with("gemma3.rope.local.") || key.starts_with("gemma3.rope.global.") ||
           key.starts_with("gemma3.vision.") || key.starts_with("gemma3.mm.");
  };
  return std::ranges::any_of(metadata.keys(), is_ollamas) ||
         !metadata.number("gemma3.attention.layer_norm_rms_epsilon");
}

inline void assume_ollama_gemma3(GgufSettings& settings) {
  settings.assume("attention.layer_norm_rms_epsilon", 1e-6);
  settings.assume("rope.global.freq_base", 1e6);
  // The 4B, 12B and 27B models are scaled. Ollama knows them by their context, and once knew them
  // by their layers, since its first files declare a short context.
  const size_t layers = settings.count("block_count");
  if (settings.count("context_length", 0) >= 131072 || layers == 34 || layers == 48 || layers == 62)
    settings.assume("rope.scaling.factor", 8);
}

}  // namespace lockstep
