#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// A program in a process group of its own, none of which outlives this object. What it prints goes
// to standard error, since standard output holds the verdict.
class Child {
 public:
  // `words` are the program, which is sought on PATH, and its arguments. Throws if it cannot start.
  Child(std::vector<std::string> words, const std::filesystem::path& folder);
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
};

}  // namespace lockstep
