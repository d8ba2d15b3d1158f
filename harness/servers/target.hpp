#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::servers {

// The server to judge: one that is running, or a command that starts one.
struct Target {
  std::string url = {};
  std::string command = {};
  std::optional<std::string> served_name = {};
  std::chrono::seconds limit{600};          // for starting, and for each reply
  std::filesystem::path folder = ".";       // in which the command runs
  std::vector<std::string> variables = {};  // more for its environment, as NAME=VALUE
};

}  // namespace lockstep::servers
