#pragma once

#include <span>

#include "model/tokenizer/bpe.hpp"
#include "model/tokenizer/spec.hpp"

namespace lockstep {

class Tokenizer {
 public:
  explicit Tokenizer(TokenizerSpec spec);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  // With the model's own BOS and EOS. Special tokens written in the text become their ids.
  std::vector<Token> encode(std::string_view text) const;

  // A token's bytes, which may be part of a UTF-8 character. Empty for an id without a piece.
  std::string bytes_of(Token id) const;

  // The text of a sequence, without the BOS and leading space that `encode` adds.
  std::string decode(std::span<const Token> ids) const;

  const TokenizerSpec& spec() const { return spec_; }

 private:
  struct Segment {
    std::string_view text;
    std::optional<Token> added;
  };

  std::string normalized(std::string_view text) const;
  static std::vector<Segment> cut_at(const std::vector<AddedToken>& tokens, std::string_view text);
  void encode_words(std::string_view text, bool at_start, std::vector<Token>& ids) const;

  TokenizerSpec spec_;
  Bpe bpe_;
  std::unordered_map<Token, std::string> added_texts_;
  std::vector<AddedToken> raw_added_;  // longest first, like the next
  std::vector<AddedToken> normalized_added_;
};

}  // namespace lockstep
