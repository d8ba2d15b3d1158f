#pragma once

#include "harness/servers/interview.hpp"

namespace lockstep::servers {

struct Exchange {
  Question question;
  Answer answer;
};

// A server whose way of asking is known, with what it has answered so far.
struct Acquaintance {
  Client& client;
  Way way;
  const AnyModel& model;
  const std::vector<Exchange>& exchanges;
};

// Holds its tokenizer, chat template and stop ids to the model's, and enters in `result` what
// differs, what its replies must still show, and what could not be checked.
void check_before_the_model(const Acquaintance& known, Interview& result);

}  // namespace lockstep::servers
