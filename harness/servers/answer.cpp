#include "harness/servers/answer.hpp"

#include "harness/servers/layouts.hpp"

namespace lockstep::servers {
namespace {

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text,
                             [](char byte) { return static_cast<unsigned char>(byte) < 0x80; });
}

std::optional<Token> id_of(const Entry& entry, const Spelling& spelling) {
  return entry.id ? entry.id : spelling.id_of(entry.text);
}

// The list must stay one of the likeliest tokens, so it ends above the first that is not known. In
// an object, tokens of the same text have overwritten each other, so nothing is sure.
OutputToken output_token(Token chosen, Position position, const Spelling& spelling) {
  OutputToken token{{chosen, position.chosen.logprob}};
  std::erase_if(position.top, [](const Entry& one) { return one.logprob <= masked_logprob; });
  double unknown = -HUGE_VAL;
  for (const Entry& entry : position.top) {
    if (const auto id = id_of(entry, spelling)) {
      token.top.push_back({*id, entry.logprob});
    } else {
      unknown = position.is_keyed_by_text ? HUGE_VAL : std::max(unknown, entry.logprob);
    }
  }
  std::erase_if(token.top, [&](const Logprob& one) { return one.value <= unknown; });
  return token;
}

Answer::Row row_of(Token chosen, const Position& position, const Spelling& spelling) {
  if (position.chosen.logprob <= masked_logprob) return {chosen, {}};
  return {chosen, output_token(chosen, position, spelling)};
}

// llama-server gives no entry for a token that ends inside a character. An entry is used if it has
// only one possible place.
std::vector<Answer::Row> rows_by_ids(const Layout& layout, const Spelling& spelling) {
  const std::vector<Token>& ids = *layout.ids;
  std::vector<Answer::Row> rows;
  rows.reserve(ids.size());
  for (const Token id : ids) rows.push_back({id, {}});
  const auto fits = [&](const Position& position, size_t place) {
    return position.chosen.id ? position.chosen.id == ids[place]
                              : ids.size() == layout.positions.size();
  };
  std::vector<size_t> earliest;
  for (size_t place = 0; place < ids.size() && earliest.size() < layout.positions.size(); ++place) {
    if (fits(layout.positions[earliest.size()], place)) earliest.push_back(place);
  }
  if (earliest.size() < layout.positions.size())
    throw Error("its logprobs are not of the ids that it lists");
  for (size_t place = ids.size(), left = earliest.size(); left > 0;) {
    if (!fits(layout.positions[left - 1], --place)) continue;
    if (earliest[--left] == place)
      rows[place] = row_of(ids[place], layout.positions[left], spelling);
  }
  return rows;
}

// Of equal ones, argmax takes the lowest id.
Entry likeliest_of(const Position& position) {
  if (position.top.empty()) return position.chosen;
  return std::ranges::max(position.top, {}, [](const Entry& one) {
    return std::pair(one.logprob, -int64_t{one.id.value_or(0)});
  });
}

// Where tokens must be told by their text, a server may have joined the parts of a character, so
// the rows end at the first that is not plain. They must also spell the reply's own text.
std::vector<Answer::Row> rows_by_entries(Layout layout, const Api& api, const Spelling& spelling) {
  const bool lacks_some = layout.generated > layout.positions.size();
  std::vector<Answer::Row> rows;
  std::string spelt;
  for (Position& position : layout.positions) {
    if (api.is_greedy) position.chosen = likeliest_of(position);
    const auto id = id_of(position.chosen, spelling);
    if (!id || ((lacks_some || !position.chosen.id) && !is_ascii(position.chosen.text))) break;
    if ((api.is_greedy || !position.chosen.id) && layout.text && spelling.tokenizer != nullptr) {
      spelt += spelling.tokenizer->bytes_of(*id);
      const auto without_blanks = [](std::string_view text) {
        return text.substr(std::min(text.find_first_not_of(" \n"), text.size()));
      };
      // The text may lack a last token, such as the one that stopped it.
      if (!without_blanks(*layout.text).starts_with(without_blanks(spelt)) &&
          !without_blanks(spelt).starts_with(without_blanks(*layout.text)))
        break;
    }
    rows.push_back(row_of(*id, position, spelling));
  }
  return rows;
}

void require_complete(const Layout& layout, const Question& question, bool has_stopped) {
  const size_t given = layout.positions.size();
  const size_t generated =
      std::max(given, layout.ids ? layout.ids->size() : layout.generated.value_or(0));
  const bool has_text = !layout.text.value_or("").empty();
  if (generated > question.tokens + 1)
    throw Error("it has {} tokens, where {} were asked for", generated, question.tokens);
  if (generated == 0 && !has_text && !has_stopped) throw Error("it is empty: there are no tokens");
  // Only parts of characters, and a token that stops the reply, may come without logprobs.
  const bool may_lack_some = !is_ascii(layout.text.value_or(""));
  if (given == 0 && (has_text || !has_stopped) && !(may_lack_some && layout.ids))
    throw NoLogprobs("it has no logprobs");
  if (generated < question.tokens && !has_stopped)
    throw Error("it was cut off after {} of the {} tokens that were asked for", generated,
                question.tokens);
  if (given + (has_stopped ? 1 : 0) < generated && !may_lack_some)
    throw Error("it has logprobs for only {} of its {} tokens", given, generated);
}

}  // namespace

Spelling::Spelling(const Tokenizer* of_model) : tokenizer(of_model) {
  if (tokenizer == nullptr) return;
  const TokenizerSpec& spec = tokenizer->spec();
  // Where a piece and a fallback byte have one text, a trained model means the piece, which is
  // later.
  for (Token id = 0; id < std::ssize(spec.pieces); ++id) {
    const std::string bytes = tokenizer->bytes_of(id);
    ids_[bytes] = id;
    if (!is_ascii(bytes) && as_text(bytes).find("\uFFFD") != std::string::npos)
      parts_of_characters.push_back(id);
  }
  for (const AddedToken& token : spec.added) ids_[token.text] = token.id;
  // Some servers spell a token as its file does, such as with a mark for a space.
  for (Token id = 0; id < std::ssize(spec.pieces); ++id)
    ids_.try_emplace(spec.pieces[static_cast<size_t>(id)], id);
}

std::optional<Token> Spelling::id_of(const std::string& text) const {
  const auto found = ids_.find(text);
  if (found == ids_.end() || text.empty() || text.find("\uFFFD") != std::string::npos)
    return std::nullopt;
  return found->second;
}

std::vector<Reply> Answer::as_replies(const Question& question) const {
  std::vector<Reply> replies;
  std::vector<Token> before = question.ids;
  bool goes_on = false;
  for (const auto& [id, logprobs] : rows) {
    if (logprobs && !goes_on) replies.push_back({before, {}, 1, question.condition});
    if (logprobs) replies.back().output.push_back(*logprobs);
    goes_on = logprobs.has_value();
    before.push_back(id);
  }
  return replies;
}

Answer read_answer(std::string_view body, const Api& api, const Question& question,
                   const Spelling& spelling) {
  if (split(body, " \t\r\n").empty()) throw Error("it is empty");
  const Layout layout = read_layout(parse_python_json(body));
  const bool has_stopped =
      layout.finish == "stop" || layout.finish == "eos" || layout.finish == "word";
  require_complete(layout, question, has_stopped);
  const bool had_ids = layout.ids || (!layout.positions.empty() && layout.positions[0].chosen.id);
  if (!had_ids && !layout.positions.empty() && spelling.tokenizer == nullptr)
    throw Error("it gives only the tokens' text, and the model has no tokenizer to find their ids");
  Answer answer{layout.ids ? rows_by_ids(layout, spelling) : rows_by_entries(layout, api, spelling),
                true,
                has_stopped,
                had_ids,
                layout.prompt_tokens,
                layout.fingerprint};
  answer.is_whole =
      answer.rows.size() >= std::max(layout.positions.size(), layout.generated.value_or(0));
  return answer;
}

}  // namespace lockstep::servers
