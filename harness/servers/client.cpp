#include "harness/servers/client.hpp"

namespace lockstep::servers {
namespace {

bool lacks_route(const HttpReply& reply) {
  return reply.status == 404 || reply.status == 405 || reply.status == 501;
}

bool dislikes_request(const HttpReply& reply) { return reply.status == 400 || reply.status == 422; }

bool can_be_asked(const Api& api, const Question& question) {
  if (api.takes == Api::Takes::Chat) return !question.messages.is_null();
  return api.takes == Api::Takes::Ids || !question.text.empty();
}

}  // namespace

HttpReply Client::send(const Way& way, Question question) {
  question.parts_of_characters = spelling.parts_of_characters;
  Json body = way.api->body(question, way.top);
  if (!server.model.empty()) body["model"] = server.model;
  return http_.send(way.api->path, body);
}

Answer Client::read(const HttpReply& reply, const Way& way, const Question& question) const {
  if (!reply.is_ok()) throw Error("{}: {}", way.api->path, http_.refusal_in(reply));
  const std::string subject = fmt::format("the reply from {}", way.api->path);
  try {
    return read_answer(reply.body, *way.api, question, spelling);
  } catch (const NoLogprobs& error) {
    throw NoLogprobs("{}: {}", subject, error.what());
  } catch (const std::exception& error) {
    throw Error("{}: {}", subject, http_.quoted(error.what()));
  }
}

Answer Client::ask(const Way& way, const Question& question) {
  return read(send(way, question), way, question);
}

std::optional<Answer> Client::try_to_ask(const Way& way, const Question& question) {
  const HttpReply reply = send(way, question);
  if (dislikes_request(reply)) return std::nullopt;
  return read(reply, way, question);
}

Way Client::find_way(std::span<const Api* const> apis, const Question& question) {
  std::string refusal;
  std::string lack;
  for (const Api* api : apis) {
    for (const size_t top : {api->longest_top, size_t{5}, size_t{1}}) {
      if (!can_be_asked(*api, question)) break;
      const HttpReply reply = send({api, top}, question);
      if (lacks_route(reply) || dislikes_request(reply)) {
        if (std::string& words = lacks_route(reply) ? lack : refusal; words.empty())
          words = fmt::format("{}: {}", api->path, http_.refusal_in(reply));
        if (lacks_route(reply)) break;
        continue;
      }
      try {
        const Answer answer = read(reply, {api, top}, question);
        // mlx-lm's starts with its version.
        if (const auto parts = split(answer.fingerprint, "-"); api == &mlx_api && !parts.empty())
          server.engine = http_.quoted(fmt::format("mlx_lm.server {}", parts[0]));
        return {api, top};
      } catch (const NoLogprobs& error) {
        refusal = error.what();
        break;
      }
    }
  }
  if (refusal.empty() && lack.empty()) lack = "it takes only text, and the model has no tokenizer";
  throw Unsupported("{}", refusal.empty() ? lack : refusal);
}

}  // namespace lockstep::servers
