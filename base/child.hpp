#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// The words that run a user's command with variables such as "NAME=value". Those go in as arguments
// of env, so no path is ever part of shell text.
std::vector<std::string> in_a_shell(const std::string& command, std::vector<std::string> variables);

// A program in a process group of its own, none of which outlives this object, even if this process
// is killed. What it prints goes to `log` or else to standard error, since standard output holds
// the verdict.
class Child {
 public:
  // `words` are the program, which is sought on PATH, and its arguments. Throws if it cannot start.
  Child(std::vector<std::string> words, const std::filesystem::path& folder,
        const std::filesystem::path& log = {});
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  struct End {
    bool was_killed;
    int status;  // or the signal
  };
  // None if it is still running after `limit`.
  std::optional<End> wait(std::chrono::seconds limit) const;

 private:
  pid_t id_ = 0;
  pid_t guard_ = 0;
  int lifeline_ = -1;  // the guard ends the group once this pipe closes
};

}  // namespace lockstep
