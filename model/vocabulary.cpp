#include "model/vocabulary.hpp"

#include "base/error.hpp"

namespace lockstep {

const Tokenizer& LazyTokenizer::get() const {
  if (!tokenizer_) {
    try {
      tokenizer_ = std::make_unique<Tokenizer>(read_());
    } catch (const std::exception& error) {
      throw Error("model '{}' has no usable tokenizer ({}); work with ids: --tokens, --ids",
                  model_.string(), error.what());
    }
  }
  return *tokenizer_;
}

std::optional<Token> LazyTokenizer::bos() const {
  try {
    const std::vector<Token>& prefix = get().spec().prefix;
    return prefix.empty() ? std::nullopt : std::optional(prefix.front());
  } catch (const Error&) {
    return std::nullopt;
  }
}

void require_in_vocabulary(std::span<const Token> tokens, size_t vocab) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || static_cast<size_t>(tokens[i]) >= vocab) {
      throw Error("token id {} at index {} is outside the vocabulary (0 to {})", tokens[i], i,
                  vocab - 1);
    }
  }
}

}  // namespace lockstep
