#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// How text is cut into the words that merges stay within. A GGUF file stores only its name.
struct WordRule {
  std::string_view names;             // between spaces
  std::vector<std::string> patterns;  // each cuts the words of the one before
  bool whole_words_first = false;
  bool adds_bos = false;
  bool composes = false;      // NFC
  bool marks_spaces = false;  // as SentencePiece does, in place of an alphabet of bytes
};

// Throws if the name is unknown.
const WordRule& word_rule_named(std::string_view name);

}  // namespace lockstep
