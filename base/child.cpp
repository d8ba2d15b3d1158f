#include "base/child.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "base/error.hpp"
#include "base/progress.hpp"

// POSIX leaves this declaration to the program.
extern char** environ;  // NOLINT(readability-redundant-declaration)

namespace lockstep {

Child::Child(std::vector<std::string> words, const std::filesystem::path& folder) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addchdir_np(&files, folder.c_str());
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  const int failure =
      posix_spawnp(&id_, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  if (failure != 0) throw Error("cannot start {}: {}", words[0], std::strerror(failure));
}

Child::~Child() {
  kill(-id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

std::optional<Child::End> Child::wait(std::chrono::seconds limit) const {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  siginfo_t end{};
  // It is left unreaped, so that its id still names its group in the destructor.
  while (waitid(P_PID, static_cast<id_t>(id_), &end, WEXITED | WNOHANG | WNOWAIT) == 0 &&
         end.si_pid == 0) {
    throw_if_interrupted();
    if (std::chrono::steady_clock::now() > deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return End{end.si_code != CLD_EXITED, end.si_status};
}

}  // namespace lockstep
