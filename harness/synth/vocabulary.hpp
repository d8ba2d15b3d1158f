#pragma once

#include <string>
#include <utility>
#include <vector>

namespace lockstep {

// A small SentencePiece-style vocabulary, so that a random model takes text. Its ids are <unk>, <s>
// and </s>, the 256 bytes, letters, pairs of letters, and then filler.
struct ToyVocabulary {
  // Has no pieces if `size` cannot hold the bytes and the space.
  explicit ToyVocabulary(size_t size);

  static constexpr size_t special_count = 3;
  static constexpr size_t bytes_end = special_count + 256;

  std::vector<std::string> pieces;
  std::vector<std::pair<std::string, std::string>> merges;  // in the order of their pieces
};

}  // namespace lockstep
