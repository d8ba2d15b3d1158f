#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "model/model_files.hpp"
#include "model/vocabulary.hpp"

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
  // Empty if the backends can run it. If not, only the reference reads its weights.
  std::string what_lacks_kernels() const;
  const Weight& weight(TensorId id) const { return weights_.at(id); }
  // Empty if the projection has none.
  Weight bias(Role role, int layer) const;

  const LazyTokenizer& lazy_tokenizer() const { return tokenizer_; }
  const Tokenizer& tokenizer() const { return tokenizer_.get(); }
  void require_known(std::span<const Token> tokens) const {
    require_in_vocabulary(tokens, config().vocab);
  }

 private:
  ModelFiles files_;
  std::map<TensorId, Weight> weights_;
  LazyTokenizer tokenizer_;
};

}  // namespace lockstep
