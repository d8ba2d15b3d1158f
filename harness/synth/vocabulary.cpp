#include "harness/synth/vocabulary.hpp"

#include <fmt/format.h>

#include "model/tokenizer/stages.hpp"

namespace lockstep {

ToyVocabulary::ToyVocabulary(size_t size) {
  if (size <= bytes_end) return;
  pieces = {"<unk>", "<s>", "</s>"};
  for (int byte = 0; byte < 256; ++byte) pieces.push_back(fmt::format("<0x{:02X}>", byte));
  std::vector<std::string> letters{std::string(stages::space_mark)};
  for (const char letter : std::string_view("etaoinshrdlcumwfgypbvkjxqz"))
    letters.emplace_back(1, letter);
  pieces.insert(pieces.end(), letters.begin(), letters.end());
  for (const std::string& first : letters) {
    for (size_t second = 1; second < letters.size() && pieces.size() < size; ++second) {
      merges.emplace_back(first, letters[second]);
      pieces.push_back(first + letters[second]);
    }
  }
  while (pieces.size() < size) pieces.push_back(fmt::format("[{}]", pieces.size()));
  pieces.resize(size);
}

}  // namespace lockstep
