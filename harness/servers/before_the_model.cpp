#include "harness/servers/before_the_model.hpp"

#include "base/progress.hpp"
#include "harness/servers/chats.hpp"

namespace lockstep::servers {
namespace {

// What pre-tokenizers cut differently: contractions, digits, runs of blanks, and other scripts.
constexpr const char* awkward_text =
    "It's 1234567.89, isn't it?  WE'LL see:\n\n\tif (x[i] != y_2) {  return \"caf\u00E9\"; }\r\n"
    "\u4F60\u597D \u043C\u0438\u0440 \U0001F642 The end of the";

Json sample_chats() {
  const auto turn = [](const char* role, const char* content) {
    return Json{{"role", role}, {"content", content}};
  };
  const Json question = turn("user", "Is it \"warm\" in Z\u00FCrich?");
  return Json::array(
      {Json::array({question, turn("assistant", "Not today."), turn("user", "And tomorrow?")}),
       Json::array({question}), Json::array({turn("system", "Answer briefly."), question})});
}

class Checks {
 public:
  Checks(const Acquaintance& known, Interview& result)
      : client_(known.client),
        known_(known),
        result_(result),
        tokenizer_(tokenizer_of(known.model)),
        settings_(read_chat_settings(known.model.path(),
                                     tokenizer_ != nullptr ? &tokenizer_->spec() : nullptr)) {}

  void run() {
    if (tokenizer_ == nullptr) {
      result_.trusted.emplace_back("its tokenizer and chat template");
    } else if (check_tokenizer()) {
      check_template();
    }
    check_stop_ids();
  }

 private:
  std::string quoted(std::span<const Token> ids) const {
    std::string text;
    for (const Token id : ids) text += tokenizer_ != nullptr ? tokenizer_->bytes_of(id) : "";
    return fmt::format("{} ({})", as_text(text), fmt::join(ids, ","));
  }

  // A server's text gets BOS as any other does, unless it has one.
  std::vector<Token> ids_in(const Json& prompt) const {
    if (!prompt.is_string()) return field<std::vector<Token>>({{"tokens", prompt}}, "tokens");
    std::vector<Token> ids = tokenizer_->encode(prompt.get<std::string>());
    if (ids.size() > 1 && !tokenizer_->spec().prefix.empty() && ids[0] == ids[1])
      ids.erase(ids.begin());
    return ids;
  }

  bool are_equal(std::string_view fault, std::string_view of, std::span<const Token> own,
                 std::span<const Token> theirs) {
    constexpr size_t shown = 6;
    if (std::ranges::equal(own, theirs)) return true;
    const auto same = static_cast<size_t>(std::ranges::mismatch(own, theirs).in1 - own.begin());
    const auto rest_of = [&](std::span<const Token> ids) {
      return ids.size() == same ? "nothing"
                                : quoted(ids.subspan(same, std::min(shown, ids.size() - same)));
    };
    reports::Finding finding =
        finding_of(fault, fmt::format("from token {} of {}, the model has {} and the server {}",
                                      same, of, rest_of(own), rest_of(theirs)));
    finding.position = static_cast<int32_t>(same);
    finding.expected = same < own.size() ? own[same] : -1;
    finding.token = same < theirs.size() ? theirs[same] : -1;
    finding.actual = finding.token;
    result_.findings.push_back(std::move(finding));
    return false;
  }

  // For a server that does not tell its ids. Returns whether it could be asked.
  bool probe(std::string_view fault, const Api* api, Question question) {
    constexpr size_t tokens = 8;
    question.tokens = 1;
    std::optional<Answer> answer;
    try {
      const Way way = api == known_.way.api ? known_.way : client_.find_way({&api, 1}, question);
      question.tokens = tokens;
      answer = client_.try_to_ask(way, question);
    } catch (const Unsupported&) {
      return false;
    }
    if (!answer) return false;
    // Its count can be relied on if it was right for every other prompt.
    if (!result_.miscount &&
        answer->prompt_tokens.value_or(question.ids.size()) != question.ids.size()) {
      result_.findings.push_back(finding_of(
          fault, fmt::format("it counts {} tokens in {}, for which the model has {}",
                             *answer->prompt_tokens, question.condition, question.ids.size())));
      return true;
    }
    const std::vector<Reply> replies = answer->as_replies(question);
    if (!replies.empty()) result_.probes.push_back({fault, question.condition, replies});
    return !replies.empty();
  }

  // Returns false if it differs, which would also change every chat.
  bool check_tokenizer() {
    const std::vector<Token> own = tokenizer_->encode(awkward_text);
    const char* of = "a sample text";
    if (const Json theirs = client_.server.tokenize(awkward_text); !theirs.is_null())
      return are_equal("tokenizer-differs", of, own, ids_in(theirs));
    const Api* api = known_.way.api->takes == Api::Takes::Text ? known_.way.api : &openai_text_api;
    if (!probe("tokenizer-differs", api, {of, own, awkward_text}))
      result_.trusted.emplace_back("its tokenizer");
    return result_.findings.empty();
  }

  void check_template() {
    if (!settings_.templates.contains("default")) return;
    const Json chats = sample_chats();
    std::vector<std::vector<std::vector<Token>>> prompts;
    try {
      prompts = prompts_of_chats(settings_, *tokenizer_, chats);
    } catch (const Error&) {
      throw_if_interrupted();
      result_.trusted.emplace_back(
          "its chat template, which takes a LOCKSTEP_PYTHON with transformers and jinja2");
      return;
    }
    bool has_compared = false;
    for (size_t i = 0; i < chats.size(); ++i) {
      const Json theirs = prompts[i].empty() ? Json() : client_.server.render(chats[i]);
      if (theirs.is_null()) continue;
      has_compared = true;
      if (const std::vector<Token> ids = ids_in(theirs);
          std::ranges::count(prompts[i], ids) == 0 &&
          !are_equal("template-differs", "a sample chat", prompts[i][0], ids))
        return;
    }
    if (has_compared) return;
    if (prompts[0].empty() || !probe("template-differs", client_.server.chat_api,
                                     {"a sample chat", prompts[0][0], "", chats[0]}))
      result_.trusted.emplace_back("its chat template");
  }

  bool may_stop_at(Token id) const {
    // llama.cpp also stops at special tokens whose text it knows.
    return settings_.stop_ids.contains(id) || settings_.implied_stop_ids.contains(id) ||
           (client_.server.is_ggml && tokenizer_ != nullptr &&
            std::ranges::count(tokenizer_->spec().added, id, &AddedToken::id) > 0);
  }

  bool stop_differs(const char* how, Token id) {
    result_.findings.push_back(finding_of(
        "stop-differs", fmt::format("it {} {}, and the model's stop ids are {}", how,
                                    quoted({&id, 1}), fmt::join(settings_.stop_ids, ","))));
    result_.findings.back().token = id;
    return true;
  }

  bool shows_other_stop(const Answer& answer) {
    for (const Answer::Row& row : answer.rows) {
      const bool is_last = &row == &answer.rows.back();
      if (!is_last && settings_.stop_ids.contains(row.id))
        return stop_differs("goes on after", row.id);
      if (is_last && answer.has_stopped && answer.is_whole && answer.had_ids &&
          known_.way.api->gives_stop_token && !may_stop_at(row.id))
        return stop_differs("stops at", row.id);
    }
    return false;
  }

  // A part of a character can end llama-server.
  bool is_safe_to_force(Token id) const {
    if (id < 0 || std::cmp_greater_equal(id, known_.model.vocab()) || tokenizer_ == nullptr)
      return false;
    return std::ranges::count(client_.spelling.parts_of_characters, id) == 0;
  }

  void check_stop_ids() {
    constexpr size_t most_forced = 4;
    if (settings_.stop_ids.empty()) return;
    if (const auto own = client_.spelling.id_of(client_.server.stop_text);
        own && !may_stop_at(*own) && stop_differs("stops at", *own))
      return;
    for (const Exchange& one : known_.exchanges) {
      if (shows_other_stop(one.answer)) return;
    }
    size_t seen = 0;
    for (const Token id : settings_.stop_ids) {
      if (seen == most_forced || !known_.way.api->can_force || !is_safe_to_force(id)) break;
      Question question = known_.exchanges.back().question;
      question.tokens = 3;
      question.forced = id;
      const auto answer = client_.try_to_ask(known_.way, question);
      if (answer && shows_other_stop(*answer)) return;
      // Otherwise it has passed over the bias.
      if (!answer || !answer->has_stopped || answer->rows.size() > 1) break;
      ++seen;
    }
    if (seen < settings_.stop_ids.size()) result_.trusted.emplace_back("its stop ids");
  }

  Client& client_;
  const Acquaintance& known_;
  Interview& result_;
  const Tokenizer* tokenizer_;
  ChatSettings settings_;
};

}  // namespace

void check_before_the_model(const Acquaintance& known, Interview& result) {
  Checks(known, result).run();
}

}  // namespace lockstep::servers
