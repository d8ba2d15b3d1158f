#include "harness/conversion/vocabulary.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "base/text.hpp"
#include "model/tokenizer/stages.hpp"

namespace lockstep {
namespace {

using Differences = std::vector<reports::ModelDifference>;

// Each is cut differently by some two rules. None has a combining accent: llama.cpp joins none to
// its letter, which no conversion could mend.
constexpr auto awkward_texts = std::to_array<std::string_view>({
    "It's 12345 km; THEY'RE in the café (openDoor).\n\nNext:\tx=3.14",
    "We'll see 2024/10 of o'sullivan, I'VE heard; don't",
    "1 12 123 1234 1234567 0.001 1,000,000 v2x10 ½ ٣٤",
    "x_y = a->b + c[i]; // HTTPServer\nif (a <= b) {\n\treturn `a`|$b;\n}\n",
    "https://example.org/a/b?c=d#e.\n/usr/bin/.name",
    " a  b   c        d\t\te \u00A0f\u3000g  ",
    "line\n\n  indented\r\n\n \n    end.\n\n\n",
    "日本語のテキスト、中文文本，한국어 텍스트 abc中文123",
    "Привет, мир! Ελληνικά مرحبا שלום हिन्दी भाषा ภาษาไทย",
    "🙂 🇫🇷 ok👍🏽 … “quoted” — Ångström İstanbul straße",
    " ",
});

// None if the vocabulary cannot spell the text.
std::optional<std::vector<Token>> ids_of(const Tokenizer& tokenizer, std::string_view text) {
  try {
    return tokenizer.encode(text);
  } catch (const Error&) {
    return std::nullopt;
  }
}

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
  for (size_t i = 0; i < awkward_texts.size() && differences.empty(); ++i) {
    const auto ours = ids_of(a, awkward_texts[i]);
    if (!ours) continue;
    const auto theirs = ids_of(b, awkward_texts[i]);
    compare_ids("ids of a sample text", *ours, theirs.value_or(std::vector<Token>()));
    if (!differences.empty())
      differences.back().detail += fmt::format(", for {:?}", awkward_texts[i]);
  }
  return differences;
}

}  // namespace lockstep
