#pragma once

#include "harness/servers/client.hpp"
#include "harness/servers/launch.hpp"
#include "harness/servers/questions.hpp"
#include "reports/verdict.hpp"

namespace lockstep::servers {

// Replies to a prompt whose ids the server does not tell. They are judged with the ids that the
// model would make of it, and if they alone are wrong, so were the ids.
struct Probe {
  std::string_view fault;
  std::string prompt;  // in words
  std::vector<Reply> replies;
};

// All that a server has said. It needs the server no longer.
struct Interview {
  std::string url;
  Server server;
  bool is_on_this_machine = false;
  std::vector<Reply> replies = {};

  std::vector<reports::Finding> findings = {};  // in its tokenizer, template and stop ids
  std::string_view fault_of_prompts = {};       // that would change their ids, if it takes none
  // It counts other tokens in the prompts than were meant, which would explain wrong replies.
  std::optional<reports::Finding> miscount = {};
  std::vector<Probe> probes = {};
  std::vector<std::string> trusted = {};
  std::vector<std::string> assumed = {};
};

// Starts the server if the target is a command, and stops it again. Without `checks_text`, only
// the model's arithmetic is asked about.
Interview interview(const Target& target, const AnyModel& model, const Wishes& wishes,
                    bool checks_text);

// At the site `tokens`.
reports::Finding finding_of(std::string_view fault, std::string evidence);

}  // namespace lockstep::servers
