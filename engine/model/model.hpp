#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "engine/model/config.hpp"
#include "engine/model/tensor_store.hpp"
#include "engine/model/tensors.hpp"
#include "engine/model/tokenizer/tokenizer.hpp"

namespace lockstep {

// What a format's reader finds, before it is matched to the tensors that the model needs.
struct ModelFiles {
  ModelFormat format = ModelFormat::Gguf;
  ModelConfig config;
  TensorStore store;
  std::function<TokenizerSpec()> read_tokenizer;
};

ModelFiles read_gguf_model(const std::filesystem::path& file);
ModelFiles read_hf_model(const std::filesystem::path& folder);

// A configuration and views of memory-mapped weights.
class Model {
 public:
  // A GGUF file or a Hugging Face folder. Throws on any feature that is not implemented.
  explicit Model(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const ModelConfig& config() const { return files_.config; }
  QkOrder qk_order() const { return stored_qk_order(files_.config, files_.format); }
  const Weight& weight(TensorId id) const { return weights_.at(id); }

  // Read on first use, so that a missing or unknown tokenizer still allows running on ids.
  const Tokenizer& tokenizer() const;

  // Throws unless every id is in the vocabulary.
  void require_known(std::span<const Token> tokens) const;

 private:
  std::filesystem::path path_;
  ModelFiles files_;
  std::map<TensorId, Weight> weights_;
  mutable std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace lockstep
