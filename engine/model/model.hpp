#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "engine/model/model_files.hpp"
#include "engine/model/tokenizer/tokenizer.hpp"

namespace lockstep {

// A configuration and views of memory-mapped weights.
class Model {
 public:
  // `path` is as for read_model_files. Throws on any feature that is not implemented.
  explicit Model(const std::filesystem::path& path, const ModelOptions& options = {});

  const std::filesystem::path& path() const { return files_.path; }
  const ModelFiles& files() const { return files_; }
  const ModelConfig& config() const { return files_.config; }
  QkOrder qk_order() const { return files_.qk_order(); }
  const Weight& weight(TensorId id) const { return weights_.at(id); }
  // Empty if the projection has none.
  Weight bias(Role role, int layer) const;

  // Read on first use, so that a missing or unknown tokenizer still allows running on ids.
  const Tokenizer& tokenizer() const;

  // The id that the tokenizer puts first, if there is a tokenizer and it does.
  std::optional<Token> bos() const;

  // Throws unless every id is in the vocabulary.
  void require_known(std::span<const Token> tokens) const;

 private:
  ModelFiles files_;
  std::map<TensorId, Weight> weights_;
  mutable std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace lockstep
