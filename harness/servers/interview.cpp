#include "harness/servers/interview.hpp"

#include <future>

#include "harness/causes/faults.hpp"
#include "harness/findings/tally.hpp"
#include "harness/servers/before_the_model.hpp"
#include "harness/servers/chats.hpp"

namespace lockstep::servers {
namespace {

Json as_chat(const std::string& text) {
  return Json::array({{{"role", "user"}, {"content", "Go on with this text: " + text}}});
}

void turn_into_chats(Questions& questions, const AnyModel& model) {
  Json chats = Json::array();
  for (auto& round : questions.rounds) {
    for (Question& question : round) chats.push_back(question.messages = as_chat(question.text));
  }
  const auto prompts = concerning("it takes only chats", [&] {
    return prompts_of_chats(read_chat_settings(model.path(), &model.tokenizer().spec()),
                            model.tokenizer(), chats);
  });
  auto next = prompts.begin();
  for (auto& round : questions.rounds) {
    for (Question& question : round) {
      if (next->empty())
        throw Error("it takes only chats, and the model's template refuses a plain question");
      question.ids = (next++)->front();
    }
  }
}

// A reply may end at once, or at a token that cannot be told from its text. Another seed gets
// further.
std::vector<Exchange> ask_until_long(Client& client, const Way& way, Question question) {
  constexpr size_t most_seeds = 3;
  std::vector<Exchange> exchanges;
  size_t tokens = 0;
  do {
    exchanges.push_back({question, client.ask(way, question)});
    tokens += exchanges.back().answer.rows.size();
    ++question.seed;
  } while (2 * tokens < question.tokens && exchanges.size() < most_seeds && !way.api->is_greedy);
  return exchanges;
}

std::vector<Exchange> ask_all(Client& client, const Way& way, const Questions& questions) {
  std::vector<Exchange> all;
  for (const std::vector<Question>& round : questions.rounds) {
    std::vector<std::future<std::vector<Exchange>>> pending;
    pending.reserve(round.size());
    for (const Question& question : round)
      pending.push_back(
          std::async(std::launch::async, ask_until_long, std::ref(client), way, question));
    for (auto& one : pending) std::ranges::move(one.get(), std::back_inserter(all));
  }
  return all;
}

void take_replies(Interview& result, const Way& way, const std::vector<Exchange>& exchanges) {
  const char* fault = way.api->takes == Api::Takes::Chat ? "template-differs" : "tokenizer-differs";
  std::map<std::string, size_t> replies_by_condition;
  for (const auto& [question, answer] : exchanges) {
    size_t& count = replies_by_condition[question.condition];
    for (Reply& reply : answer.as_replies(question)) {
      reply.number = result.replies.size() + 1;
      result.replies.push_back(std::move(reply));
      ++count;
    }
    if (result.miscount ||
        answer.prompt_tokens.value_or(question.ids.size()) == question.ids.size())
      continue;
    result.miscount =
        finding_of(fault, fmt::format("it counts {} tokens in a prompt for which the model has {}",
                                      *answer.prompt_tokens, question.ids.size()));
  }
  if (result.replies.empty())
    throw Error("every reply is empty, or has tokens whose text is not in the model's vocabulary");
  for (const auto& [condition, count] : replies_by_condition) {
    if (count == 0) result.trusted.push_back(condition + ", which gave no token to judge");
  }
  if (way.api->takes != Api::Takes::Ids) {
    result.fault_of_prompts = fault;
    result.assumed.emplace_back("it takes no ids, so its prompts were taken to have the model's");
  }
  if (!exchanges.front().answer.had_ids)
    result.assumed.emplace_back("it gives no ids, so its tokens were looked up by their text");
}

Interview interview_at(Http& http, const Target& target, const AnyModel& model,
                       const Wishes& wishes, bool checks_text) {
  Client client(http, identify(http, target.served_name, model.path()), tokenizer_of(model));
  Questions questions = questions_for(model, wishes, client.server.context);
  Question greeting = questions.rounds.back().front();
  greeting.tokens = 2;
  if (!greeting.text.empty()) greeting.messages = as_chat(greeting.text);
  const Way way = client.find_way(client.server.apis, greeting);
  if (way.api->takes == Api::Takes::Chat) turn_into_chats(questions, model);

  const std::vector<Exchange> exchanges = ask_all(client, way, questions);
  Interview result{http.url(), client.server, http.is_on_this_machine()};
  take_replies(result, way, exchanges);
  if (!questions.unreached.empty()) result.trusted.push_back(questions.unreached);
  if (checks_text) check_before_the_model({client, way, model, exchanges}, result);
  result.server.tokenize = nullptr;
  result.server.render = nullptr;
  return result;
}

}  // namespace

Interview interview(const Target& target, const AnyModel& model, const Wishes& wishes,
                    bool checks_text) {
  questions_for(model, wishes, 0);  // so that a wish that cannot be met starts no server
  if (target.command.empty()) {
    Http http(target.url, target.limit);
    return concerning(fmt::format("server {}", http.url()),
                      [&] { return interview_at(http, target, model, wishes, checks_text); });
  }
  LaunchedServer launched(target, model);
  try {
    return interview_at(launched.http(), target, model, wishes, checks_text);
  } catch (const Error& error) {
    throw Error("the server of --serve: {}{}", error.what(), launched.how_it_ended());
  }
}

reports::Finding finding_of(std::string_view fault, std::string evidence) {
  reports::Finding finding;
  finding.place = place_of({sites::tokens});
  finding.method = "server";
  finding.ratio = reports::infinite_ratio;
  finding.cause = fault_named(fault).as_cause(std::move(evidence));
  return finding;
}

}  // namespace lockstep::servers
