#include "model/tokenizer/stages.hpp"

namespace lockstep::stages {
namespace {

struct Stretch {
  std::string_view text;
  bool matched;
};

std::vector<Stretch> stretches(const Regex& pattern, std::string_view text) {
  std::vector<Stretch> result;
  const auto* done = text.begin();
  for (const std::string_view match : pattern.matches(text)) {
    if (match.begin() > done) result.push_back({{done, match.begin()}, false});
    result.push_back({match, true});
    done = match.end();
  }
  if (done < text.end()) result.push_back({{done, text.end()}, false});
  return result;
}

}  // namespace

Normalizer prepend(std::string prefix) {
  return [prefix = std::move(prefix)](std::string_view text) {
    return text.empty() ? std::string() : prefix + std::string(text);
  };
}

Normalizer replace(Regex pattern, std::string replacement) {
  return
      [pattern = std::move(pattern), replacement = std::move(replacement)](std::string_view text) {
        std::string result;
        for (const Stretch& stretch : stretches(pattern, text)) {
          result += stretch.matched ? replacement : stretch.text;
        }
        return result;
      };
}

PreTokenizer split_on(Regex pattern, Delimiter delimiter, bool invert) {
  return [pattern = std::move(pattern), delimiter, invert](std::string_view text, bool) {
    std::vector<std::string> words;
    bool after_delimiter = false;
    for (const Stretch& stretch : stretches(pattern, text)) {
      const bool is_delimiter = stretch.matched != invert;
      const bool joins =
          (delimiter == Delimiter::MergedWithPrevious && is_delimiter && !after_delimiter) ||
          (delimiter == Delimiter::MergedWithNext && !is_delimiter && after_delimiter);
      if (joins && !words.empty()) {
        words.back() += stretch.text;
      } else if (!is_delimiter || delimiter != Delimiter::Removed) {
        words.emplace_back(stretch.text);
      }
      after_delimiter = is_delimiter;
    }
    return words;
  };
}

PreTokenizer ensure_prefix(std::string prefix, bool first_only) {
  return [prefix = std::move(prefix), first_only](std::string_view text, bool at_start) {
    const bool needed = !text.starts_with(prefix) && (at_start || !first_only);
    return std::vector{(needed ? prefix : "") + std::string(text)};
  };
}

PreTokenizer rewrite(Normalizer normalizer) {
  return [normalizer = std::move(normalizer)](std::string_view text, bool) {
    return std::vector{normalizer(text)};
  };
}

}  // namespace lockstep::stages
