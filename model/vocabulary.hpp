#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "model/tokenizer/tokenizer.hpp"

namespace lockstep {

// A model's tokenizer, read on first use, so that a missing or unknown one still allows running on
// ids.
class LazyTokenizer {
 public:
  LazyTokenizer(std::filesystem::path model, std::function<TokenizerSpec()> read)
      : model_(std::move(model)), read_(std::move(read)) {}

  const Tokenizer& get() const;
  // The id that the tokenizer puts first, if there is a tokenizer and it does.
  std::optional<Token> bos() const;

 private:
  std::filesystem::path model_;
  std::function<TokenizerSpec()> read_;
  mutable std::unique_ptr<Tokenizer> tokenizer_;
};

// Throws unless every id is below `vocab`.
void require_in_vocabulary(std::span<const Token> tokens, size_t vocab);

}  // namespace lockstep
