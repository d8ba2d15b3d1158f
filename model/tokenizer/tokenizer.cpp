#include "model/tokenizer/tokenizer.hpp"

#include <algorithm>
#include <charconv>

#include "base/text.hpp"
#include "model/tokenizer/stages.hpp"

namespace lockstep {

Tokenizer::Tokenizer(TokenizerSpec spec) : spec_(std::move(spec)), bpe_(spec_) {
  for (AddedToken token : spec_.added) {
    added_texts_[token.id] = token.text;
    if (token.normalized) token.text = normalized(token.text);
    if (!token.text.empty()) (token.normalized ? normalized_added_ : raw_added_).push_back(token);
  }
  for (auto* tokens : {&raw_added_, &normalized_added_}) {
    std::ranges::stable_sort(*tokens, std::greater(), [](const auto& t) { return t.text.size(); });
  }
}

std::string Tokenizer::normalized(std::string_view text) const {
  std::string result(text);
  for (const Normalizer& normalizer : spec_.normalizers) result = normalizer(result);
  return result;
}

std::vector<Tokenizer::Segment> Tokenizer::cut_at(const std::vector<AddedToken>& tokens,
                                                  std::string_view text) {
  std::vector<Segment> segments;
  for (size_t at = 0; at < text.size();) {
    const auto token = std::ranges::find_if(tokens, [&](const AddedToken& candidate) {
      return candidate.text[0] == text[at] && text.substr(at).starts_with(candidate.text);
    });
    if (token == tokens.end()) {
      ++at;
      continue;
    }
    const auto before = token->strips_left ? strip_right(text.substr(0, at)) : text.substr(0, at);
    if (!before.empty()) segments.push_back({before, std::nullopt});
    segments.push_back({{}, token->id});
    text.remove_prefix(at + token->text.size());
    if (token->strips_right) text = strip_left(text);
    at = 0;
  }
  if (!text.empty()) segments.push_back({text, std::nullopt});
  return segments;
}

void Tokenizer::encode_words(std::string_view text, bool at_start, std::vector<Token>& ids) const {
  std::vector<std::string> words{std::string(text)};
  for (const PreTokenizer& stage : spec_.pre_tokenizers) {
    std::vector<std::string> finer;
    for (const std::string& word : words) {
      std::ranges::move(stage(word, at_start && finer.empty()), std::back_inserter(finer));
    }
    words = std::move(finer);
  }
  for (const std::string& word : words) bpe_.encode(word, ids);
}

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  utf8_characters(text);  // the stages rely on valid UTF-8
  std::vector<Token> ids = spec_.prefix;
  for (const Segment& raw : cut_at(raw_added_, text)) {
    if (raw.added) ids.push_back(*raw.added);
    const std::string clean = normalized(raw.text);
    for (const Segment& segment : cut_at(normalized_added_, clean)) {
      if (segment.added) {
        ids.push_back(*segment.added);
      } else {
        encode_words(segment.text, ids.size() == spec_.prefix.size(), ids);
      }
    }
  }
  ids.insert(ids.end(), spec_.suffix.begin(), spec_.suffix.end());
  return ids;
}

std::string Tokenizer::bytes_of(Token id) const {
  if (const auto added = added_texts_.find(id); added != added_texts_.end()) return added->second;
  if (id < 0 || static_cast<size_t>(id) >= spec_.pieces.size()) return {};
  const std::string& piece = spec_.pieces[static_cast<size_t>(id)];
  if (spec_.byte_level) return from_byte_alphabet(piece);
  uint8_t byte = 0;
  if (piece.size() == 6 && piece.starts_with("<0x") &&
      std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5]) {
    return {static_cast<char>(byte)};
  }
  return replace_all(piece, stages::space_mark, " ");
}

std::string Tokenizer::decode(std::span<const Token> ids) const {
  const size_t prefix = spec_.prefix.size();
  if (ids.size() >= prefix && std::ranges::equal(ids.first(prefix), spec_.prefix)) {
    ids = ids.subspan(prefix);
  }
  std::string text;
  for (const Token id : ids) text += bytes_of(id);
  return spec_.adds_space && text.starts_with(' ') ? text.substr(1) : text;
}

}  // namespace lockstep
