#include "harness/run/external.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "engine/model/error.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/support/files.hpp"
#include "harness/support/progress.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A command in a process group of its own, none of which outlives this object.
class Child {
 public:
  // The variables go in as arguments of env, so no path is ever part of shell text.
  Child(const std::string& command, std::vector<std::string> words, const fs::path& folder) {
    words.insert(words.begin(), "env");
    words.insert(words.end(), {"sh", "-c", command});
    std::vector<char*> arguments(words.size() + 1);
    for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();

    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addchdir_np(&files, folder.c_str());
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO,
                                     STDOUT_FILENO);  // ours holds the verdict
    const int failure = posix_spawnp(&id_, "env", &files, &attributes, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    if (failure != 0) throw Error("cannot start the --run command: {}", std::strerror(failure));
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    kill(-id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }

  void require_success(std::chrono::seconds limit) const {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    siginfo_t end{};
    // It is left unreaped, so that its id still names its group in the destructor.
    while (waitid(P_PID, static_cast<id_t>(id_), &end, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           end.si_pid == 0) {
      throw_if_interrupted();
      if (std::chrono::steady_clock::now() > deadline) {
        throw Error("the --run command was stopped after {} s; --timeout gives it longer",
                    limit.count());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    if (end.si_code != CLD_EXITED)
      throw Error("the --run command was killed by signal {}", end.si_status);
    if (end.si_status != 0)
      throw Error("the --run command failed with exit status {}", end.si_status);
  }

 private:
  pid_t id_ = 0;
};

}  // namespace

std::unique_ptr<Trace> ExternalEngine::run(const Model& model, const Job& job,
                                           const Numerics& numerics, const fs::path& work) const {
  const fs::path tokens = fs::absolute(work / "tokens.txt");
  const fs::path dump = fs::absolute(work / "dump");
  write_file(tokens, fmt::format("{}\n", fmt::join(job.tokens, ",")));
  fs::create_directory(dump);
  Child(command,
        {fmt::format("LOCKSTEP_MODEL={}", fs::absolute(model.path()).string()),
         fmt::format("LOCKSTEP_TOKENS_FILE={}", tokens.string()),
         fmt::format("LOCKSTEP_STEPS={}", fmt::join(job.steps, ",")),
         fmt::format("LOCKSTEP_PRECISION={}", info(numerics.precision).name),
         fmt::format("LOCKSTEP_KV={}", numerics.cache.name()),
         fmt::format("LOCKSTEP_DUMP={}", dump.string())},
        folder)
      .require_success(time_limit);
  // Its exit status has told that it finished, even if it left without running its exit handlers.
  fs::remove(dump / writer_lock_file);
  if (fs::is_empty(dump)) throw Error("the --run command wrote nothing into LOCKSTEP_DUMP");
  auto trace = concerning("the dump of the --run command", [&] {
    return open_dump_folder(dump, [&](const TraceInfo&) { return shapes_of(model); });
  });
  if (const auto other = find_other_steps(*trace, job); other && must_keep_steps)
    throw Error("{}", *other);
  return trace;
}

std::optional<std::string> find_other_steps(const Trace& trace, const Job& job) {
  const std::vector<size_t> made = trace.timeline.step_sizes();
  const auto [own, asked] = std::ranges::mismatch(made, job.steps);
  if (own == made.end() || asked == job.steps.end()) return std::nullopt;
  if (own + 1 == made.end() && *own < *asked) return std::nullopt;
  return fmt::format("the engine ran steps of {} where LOCKSTEP_STEPS asked for {}",
                     reports::step_sizes(made), reports::step_sizes(job.steps));
}

}  // namespace lockstep
