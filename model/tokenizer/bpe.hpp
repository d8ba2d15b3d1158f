#pragma once

#include <unordered_map>

#include "model/tokenizer/spec.hpp"

namespace lockstep {

// Turns one word into pieces by joining neighbours, best pair first.
class Bpe {
 public:
  // `spec` must outlive this.
  explicit Bpe(const TokenizerSpec& spec);

  void encode(std::string_view word, std::vector<Token>& ids) const;

 private:
  std::optional<Token> find(std::string_view piece) const;
  // Lower joins first.
  std::optional<double> rank(std::string_view left, std::string_view right) const;
  std::vector<std::string_view> join(std::vector<std::string_view> symbols) const;
  bool encode_as_bytes(std::string_view character, std::vector<Token>& ids) const;

  const TokenizerSpec& spec_;
  std::unordered_map<std::string_view, Token> ids_;
  std::unordered_map<uint64_t, size_t> merge_ranks_;
};

}  // namespace lockstep
