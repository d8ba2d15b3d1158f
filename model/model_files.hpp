#pragma once

#include <filesystem>
#include <functional>

#include "model/tensor_store.hpp"
#include "model/tensors.hpp"
#include "model/tokenizer/spec.hpp"

namespace lockstep {

struct ModelOptions {
  // Passes over GGUF settings that Lockstep does not know, though they may change the arithmetic.
  bool allows_unknown_settings = false;
};

// What a model's files hold, whether or not the tensors fit the configuration.
struct ModelFiles {
  std::filesystem::path path;
  ModelFormat format = ModelFormat::Gguf;
  ModelConfig config;
  TensorStore store;
  std::string quantisation;  // a folder's quantization_config as JSON, or empty
  std::function<TokenizerSpec()> read_tokenizer;
  std::vector<std::string> ignored_settings;  // the unknown keys that were passed over

  QkOrder qk_order() const { return stored_qk_order(config, format); }

  // The stored tensor that serves `spec`: the embedding, for a tied output. Null if there is none.
  const StoredTensor* find(const TensorSpec& spec) const;
  // Throws if that tensor is missing, or of another shape, or of a type that is not implemented.
  Weight bind(const TensorSpec& spec) const;
  std::vector<std::string> unused_tensors() const;
};

// A GGUF file (any part of a split one), a Hugging Face folder, or the id of a model in the local
// Hugging Face cache.
ModelFiles read_model_files(const std::filesystem::path& path, const ModelOptions& options = {});

ModelFiles read_gguf_model(const std::filesystem::path& file);
ModelFiles read_hf_model(const std::filesystem::path& folder);

}  // namespace lockstep
