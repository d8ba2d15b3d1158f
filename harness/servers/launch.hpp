#pragma once

#include "base/child.hpp"
#include "base/files.hpp"
#include "harness/models/any_model.hpp"
#include "harness/servers/http.hpp"
#include "harness/servers/target.hpp"

namespace lockstep::servers {

// The user's command, serving a model on a free port for as long as this object lives.
class LaunchedServer {
 public:
  // Returns once it answers.
  LaunchedServer(const Target& target, const AnyModel& model);

  Http& http() { return http_; }
  // Empty while it runs. If not, its status and last words, to go after a message.
  std::string how_it_ended() const;

 private:
  ScratchFolder scratch_;
  int port_;
  Http http_;
  Child child_;
};

}  // namespace lockstep::servers
