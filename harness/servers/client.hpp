#pragma once

#include "harness/servers/answer.hpp"
#include "harness/servers/identify.hpp"

namespace lockstep::servers {

// A way of asking that a server has been seen to accept.
struct Way {
  const Api* api;
  size_t top;
};

class Client {
 public:
  // The tokenizer is null if the model has none.
  Client(Http& http, Server identified, const Tokenizer* tokenizer)
      : server(std::move(identified)), spelling(tokenizer), http_(http) {}

  // The first that gives logprobs for the question, with as long a list as it allows. Throws
  // Unsupported, with the first refusal, if there is none.
  Way find_way(std::span<const Api* const> apis, const Question& question);

  Answer ask(const Way& way, const Question& question);
  // None if the server refuses the request.
  std::optional<Answer> try_to_ask(const Way& way, const Question& question);

  Server server;
  const Spelling spelling;

 private:
  HttpReply send(const Way& way, Question question);
  Answer read(const HttpReply& reply, const Way& way, const Question& question) const;

  Http& http_;
};

}  // namespace lockstep::servers
