#include "harness/conversion/vocabulary.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "engine/model/text.hpp"
#include "engine/model/tokenizer/stages.hpp"

namespace lockstep {
namespace {

using Differences = std::vector<reports::ModelDifference>;

void compare_pieces(const Tokenizer& a, const Tokenizer& b, size_t ids, Differences& differences) {
  // Converters write the spaces of an added token either way.
  const auto text = [](const Tokenizer& tokenizer, Token id) {
    return replace_all(tokenizer.bytes_of(id), stages::space_mark, " ");
  };
  std::vector<Token> wrong;
  for (Token id = 0; id < static_cast<Token>(ids); ++id) {
    // They also invent names for the ids that have none.
    if (!text(a, id).empty() && text(a, id) != text(b, id)) wrong.push_back(id);
  }
  if (wrong.empty()) return;
  differences.push_back({"vocabulary", fmt::format("token {}", wrong[0]), "",
                         fmt::format(R"("{}" in A, "{}" in B; ids that differ: {})",
                                     text(a, wrong[0]), text(b, wrong[0]), wrong.size())});
}

void compare_merges(const TokenizerSpec& a, const TokenizerSpec& b, Differences& differences) {
  if (!a.scores.empty() && !b.scores.empty()) {
    const auto [mine, theirs] = std::ranges::mismatch(a.scores, b.scores);
    if (mine == a.scores.end() || theirs == b.scores.end()) return;
    differences.push_back({"vocabulary", fmt::format("score {}", mine - a.scores.begin()), "",
                           fmt::format("{} in A, {} in B", *mine, *theirs)});
  } else if (a.scores.empty() && b.scores.empty() && a.merges != b.merges) {
    const auto first = std::ranges::mismatch(a.merges, b.merges).in1 - a.merges.begin();
    differences.push_back(
        {"vocabulary", fmt::format("merge {}", first), "",
         fmt::format("of {} in A and {} in B", a.merges.size(), b.merges.size())});
  }
}

}  // namespace

Differences compare_vocabularies(const Tokenizer& a, const Tokenizer& b, size_t ids) {
  Differences differences;
  const auto compare_ids = [&](const char* name, const std::vector<Token>& mine,
                               const std::vector<Token>& theirs) {
    if (mine == theirs) return;
    differences.push_back(
        {"vocabulary", name, "",
         fmt::format("[{}] in A, [{}] in B", fmt::join(mine, ","), fmt::join(theirs, ","))});
  };
  compare_pieces(a, b, ids, differences);
  compare_merges(a.spec(), b.spec(), differences);
  compare_ids("ids before a prompt", a.spec().prefix, b.spec().prefix);
  compare_ids("ids after a prompt", a.spec().suffix, b.spec().suffix);
  // The rules that cut text into words can be compared only by their results.
  const std::string_view sample = "It's 12345 km; THEY'RE in the café (openDoor).\n\nNext:\tx=3.14";
  if (differences.empty()) compare_ids("ids of a sample text", a.encode(sample), b.encode(sample));
  return differences;
}

}  // namespace lockstep
