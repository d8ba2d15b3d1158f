#include "model/tokenizer/bpe.hpp"

#include <queue>
#include <tuple>

#include "base/error.hpp"
#include "model/tokenizer/unicode.hpp"

namespace lockstep {
namespace {

uint64_t pair_key(Token left, Token right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

// Neighbouring symbols are adjacent views of one word.
std::string_view joined(std::string_view left, std::string_view right) {
  return {left.begin(), right.end()};
}

}  // namespace

Bpe::Bpe(const TokenizerSpec& spec) : spec_(spec) {
  ids_.reserve(spec.pieces.size());
  for (size_t id = 0; id < spec.pieces.size(); ++id) ids_[spec.pieces[id]] = static_cast<Token>(id);
  merge_ranks_.reserve(spec.merges.size());
  for (size_t rank = 0; rank < spec.merges.size(); ++rank) {
    const auto left = find(spec.merges[rank].first);
    const auto right = find(spec.merges[rank].second);
    if (!left || !right) throw Error("merge {} uses a piece that is not in the vocabulary", rank);
    merge_ranks_[pair_key(*left, *right)] = rank;
  }
}

std::optional<Token> Bpe::find(std::string_view piece) const {
  const auto found = ids_.find(piece);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<double> Bpe::rank(std::string_view left, std::string_view right) const {
  const auto whole = find(joined(left, right));
  if (!whole) return std::nullopt;
  if (!spec_.scores.empty()) return -spec_.scores[static_cast<size_t>(*whole)];
  const auto left_id = find(left);
  const auto right_id = find(right);
  if (!left_id || !right_id) return std::nullopt;
  const auto found = merge_ranks_.find(pair_key(*left_id, *right_id));
  if (found == merge_ranks_.end()) return std::nullopt;
  return static_cast<double>(found->second);
}

std::vector<std::string_view> Bpe::join(std::vector<std::string_view> symbols) const {
  // A linked list with a queue of pairs, because SentencePiece takes a whole prompt as one word.
  const size_t end = symbols.size();
  std::vector<size_t> next(end);
  std::vector<size_t> previous(end);
  using Pair = std::tuple<double, size_t, size_t>;  // rank, left symbol, joined length
  std::priority_queue<Pair, std::vector<Pair>, std::greater<>> pairs;
  const auto offer = [&](size_t left) {
    if (left == end || next[left] == end) return;
    const std::string_view right = symbols[next[left]];
    if (const auto order = rank(symbols[left], right)) {
      pairs.emplace(*order, left, symbols[left].size() + right.size());
    }
  };
  for (size_t i = 0; i < end; ++i) {
    previous[i] = i == 0 ? end : i - 1;
    next[i] = i + 1;
    offer(i);
  }
  while (!pairs.empty()) {
    const auto [order, left, length] = pairs.top();
    pairs.pop();
    const size_t right = next[left];
    const bool outdated = symbols[left].empty() || right == end ||
                          symbols[left].size() + symbols[right].size() != length;
    if (outdated) continue;
    symbols[left] = joined(symbols[left], symbols[right]);
    symbols[right] = {};
    next[left] = next[right];
    if (next[left] != end) previous[next[left]] = left;
    offer(previous[left]);
    offer(left);
  }
  std::erase(symbols, std::string_view());
  return symbols;
}

bool Bpe::encode_as_bytes(std::string_view character, std::vector<Token>& ids) const {
  std::vector<Token> bytes;
  for (const char byte : character) {
    const auto id = find(fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte)));
    if (!id) return false;
    bytes.push_back(*id);
  }
  ids.insert(ids.end(), bytes.begin(), bytes.end());
  return true;
}

void Bpe::encode(std::string_view word, std::vector<Token>& ids) const {
  const bool whole = spec_.whole_words_first && find(word);
  bool after_unknown = false;
  for (const std::string_view symbol : whole ? std::vector{word} : join(utf8_characters(word))) {
    const auto id = find(symbol);
    if (id) ids.push_back(*id);
    const bool unknown = !id && !(spec_.byte_fallback && encode_as_bytes(symbol, ids));
    if (unknown && !spec_.unknown)
      throw Error("the vocabulary cannot spell '{}'",
                  spec_.byte_level ? from_byte_alphabet(symbol) : std::string(symbol));
    if (unknown && !(after_unknown && spec_.fuses_unknown)) ids.push_back(*spec_.unknown);
    after_unknown = unknown;
  }
}

}  // namespace lockstep
