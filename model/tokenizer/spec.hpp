#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "model/config.hpp"

namespace lockstep {

// Text that is matched whole before anything else, such as "<|im_start|>".
struct AddedToken {
  std::string text;
  Token id = 0;
  bool strips_left = false;  // takes the white space beside it
  bool strips_right = false;
  bool normalized = false;  // is matched after normalisation, not before
};

using Normalizer = std::function<std::string(std::string_view text)>;

// Cuts text into the words that merges stay within. `at_start` is true for the prompt's first.
using PreTokenizer = std::function<std::vector<std::string>(std::string_view text, bool at_start)>;

// A BPE tokenizer, whichever file described it.
struct TokenizerSpec {
  std::vector<std::string> pieces;  // by id
  // Pairs join in the order of `merges` or, in SentencePiece, by the joined piece's score.
  std::vector<std::pair<std::string, std::string>> merges;
  std::vector<double> scores;
  std::vector<AddedToken> added;
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  std::vector<Token> prefix;  // BOS, usually
  std::vector<Token> suffix;
  std::optional<Token> unknown;
  bool fuses_unknown = false;
  bool byte_level = false;         // pieces spell bytes in GPT-2's printable alphabet
  bool byte_fallback = false;      // a character without a piece becomes <0xAB> pieces
  bool whole_words_first = false;  // a word that is a piece skips the merges
  bool adds_space = false;         // the text gets a leading space, which decoding takes off
};

}  // namespace lockstep
