#include <cerrno>
#include <cstring>

#include "engine/model/error.hpp"
#include "harness/cli/output.hpp"
#include "harness/support/progress.hpp"

namespace {

// Read apart from the rest, so that even a mistyped command leaves an error and not an old pass.
std::optional<std::string> json_target(const std::vector<std::string>& words) {
  const std::string flag = "--json";
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i].starts_with(flag + "=")) return words[i].substr(flag.size() + 1);
    if (words[i] == flag && i + 1 < words.size() && !words[i + 1].starts_with("--"))
      return words[i + 1];
  }
  return std::nullopt;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace lockstep;
  cli::Arguments arguments;
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    arguments.json = json_target(words);
    const cli::Command command = cli::parse_command_line(words, arguments);
    if (command == nullptr) return 0;
    unwind_on_interrupt();
    cli::withdraw_old_verdict(arguments);
    const int status = command(arguments);
    if (std::fflush(stdout) != 0) throw Error("cannot write the output: {}", std::strerror(errno));
    return status;
  } catch (const std::bad_alloc&) {
    return cli::publish_error(arguments, "out of memory; try fewer tokens or smaller --steps");
  } catch (const std::exception& error) {
    return cli::publish_error(arguments, error.what());
  }
}
