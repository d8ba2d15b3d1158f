#include <fcntl.h>
#include <unistd.h>
#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/shard_choice.hpp"

namespace {

// Read apart from the rest, so that even a mistyped command leaves an error and not an old pass.
std::optional<std::string> target_of(const std::string& flag,
                                     const std::vector<std::string>& words) {
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i].starts_with(flag + "=")) return words[i].substr(flag.size() + 1);
    if (words[i] == flag && i + 1 < words.size() && !words[i + 1].starts_with("--"))
      return words[i + 1];
  }
  return std::nullopt;
}

// Replay makes and drops matrices of many megabytes all the time. Handing each back to the system
// would cost a page fault for every 4 kB of the next.
void keep_freed_memory() {
#ifdef M_MMAP_MAX
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
}

// Otherwise the next file to be opened would take a closed stream's number, and get its messages.
// Writing the result to a closed standard output must still fail.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

int run(const std::vector<std::string>& words) {
  using namespace lockstep;
  Arguments arguments;
  try {
    for (const cli::ReportFormat& format : cli::report_formats())
      arguments.*format.target = target_of(format.flag, words);
    Arguments parsed = arguments;
    arguments.shard = target_of("--shard", words);
    cli::give_reports_their_shard(arguments);
    const cli::Command command = cli::parse_command_line(words, parsed);
    if (command == nullptr) return 0;
    arguments = std::move(parsed);
    cli::give_reports_their_shard(arguments);
    unwind_on_interrupt();
    cli::withdraw_old_verdict(arguments);
    const int status = command(arguments);
    if (std::fflush(stdout) != 0) throw Error("cannot write the output: {}", std::strerror(errno));
    return status;
  } catch (const std::bad_alloc&) {
    return cli::publish_error(arguments, "out of memory; try fewer tokens or smaller --steps");
  } catch (const std::exception& error) {
    end_if_pipe_closed();
    return cli::publish_error(arguments, error.what());
  }
}

}  // namespace

int main(int argc, char** argv) {
  fill_closed_streams();
  keep_freed_memory();
  constexpr int git_skips_commit = 125;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const int status = run(words);
  const bool is_unjudged = status == static_cast<int>(lockstep::reports::Outcome::Error);
  return is_unjudged && std::ranges::count(words, "--git") > 0 ? git_skips_commit : status;
}
