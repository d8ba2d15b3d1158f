#include "base/child.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "base/error.hpp"
#include "base/progress.hpp"

// POSIX leaves this declaration to the program.
extern char** environ;  // NOLINT(readability-redundant-declaration)

namespace lockstep {

namespace {

using namespace std::chrono_literals;

// In a new process group. Returns errno's value if it fails.
template <typename SetFiles>
int spawn(pid_t& id, std::vector<std::string>& words, const SetFiles& set_files) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  posix_spawnattr_setpgroup(&attributes, 0);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  set_files(&files);
  const int failure =
      posix_spawnp(&id, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  return failure;
}

}  // namespace

std::vector<std::string> in_a_shell(const std::string& command,
                                    std::vector<std::string> variables) {
  variables.insert(variables.begin(), "env");
  variables.insert(variables.end(), {"sh", "-c", command});
  return variables;
}

Child::Child(std::vector<std::string> words, const std::filesystem::path& folder,
             const std::filesystem::path& log) {
  const int failure = spawn(id_, words, [&](posix_spawn_file_actions_t* files) {
    if (!log.empty())
      posix_spawn_file_actions_addopen(files, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addchdir_np(files, folder.c_str());
    posix_spawn_file_actions_addopen(files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(files, STDERR_FILENO, STDOUT_FILENO);
  });
  if (failure != 0) throw Error("cannot start {}: {}", words[0], std::strerror(failure));

  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return;
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  lifeline_ = ends[1];
  // It is in a group of its own, so that it does not count as a part of the program.
  std::vector<std::string> guard{
      "/bin/sh", "-c", R"(read -r _; kill -s TERM -- "$0" && sleep 5 && kill -s KILL -- "$0")",
      std::to_string(-id_)};
  if (spawn(guard_, guard, [&](posix_spawn_file_actions_t* files) {
        posix_spawn_file_actions_adddup2(files, ends[0], STDIN_FILENO);
        for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
          posix_spawn_file_actions_addopen(files, stream, "/dev/null", O_WRONLY, 0);
      }) != 0)
    guard_ = 0;
  close(ends[0]);
}

// It is asked to end first, since it may have more to stop than its group, such as a container.
Child::~Child() {
  const auto deadline = std::chrono::steady_clock::now() + 5s;
  kill(-id_, SIGTERM);
  bool is_reaped = false;
  while (std::chrono::steady_clock::now() < deadline) {
    is_reaped = is_reaped || waitpid(id_, nullptr, WNOHANG) != 0;
    if (is_reaped && kill(-id_, 0) != 0) break;
    std::this_thread::sleep_for(2ms);
  }
  kill(-id_, SIGKILL);
  if (!is_reaped) waitpid(id_, nullptr, 0);
  if (guard_ != 0) {
    kill(guard_, SIGKILL);
    waitpid(guard_, nullptr, 0);
  }
  close(lifeline_);
}

std::optional<Child::End> Child::wait(std::chrono::seconds limit) const {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  siginfo_t end{};
  // It is left unreaped, so that its id still names its group in the destructor.
  while (waitid(P_PID, static_cast<id_t>(id_), &end, WEXITED | WNOHANG | WNOWAIT) == 0 &&
         end.si_pid == 0) {
    throw_if_interrupted();
    if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return End{end.si_code != CLD_EXITED, end.si_status};
}

}  // namespace lockstep
