#include "harness/support/progress.hpp"

#include <unistd.h>

#include <csignal>

#include "engine/model/error.hpp"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

volatile std::sig_atomic_t interrupted = 0;

// A signal that the caller ignores, as under nohup, stays ignored.
void handle(int signal, void (*handler)(int), int flags = 0) {
  struct sigaction action {};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART | flags;
  sigaction(signal, &action, nullptr);
}

}  // namespace

void unwind_on_interrupt() {
  const auto note = [](int signal) { interrupted = signal; };
  // A second one of these ends the process at once.
  for (const int signal : {SIGINT, SIGTERM}) handle(signal, note, SA_RESETHAND);
  for (const int signal : {SIGHUP, SIGPIPE, SIGXCPU}) handle(signal, note);
  // The write then fails with an error. Ignoring the signal would also ignore it in a --run
  // command.
  handle(SIGXFSZ, [](int) {});
}

void end_if_pipe_closed() {
  if (interrupted != SIGPIPE) return;
  std::signal(SIGPIPE, SIG_DFL);
  std::raise(SIGPIPE);
}

void throw_if_interrupted() {
  if (interrupted != 0) throw Error("interrupted");
}

Progress::Progress(std::string task)
    : task_(std::move(task)),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      next_report_(Clock::now() + (on_terminal_ ? 500ms : 5s)) {}

Progress::~Progress() {
  if (shown_ && on_terminal_) std::fputs("\r\033[K", stderr);
}

void Progress::update(double fraction_done) {
  throw_if_interrupted();
  const std::lock_guard lock(updating_);
  if (Clock::now() < next_report_) return;
  next_report_ = Clock::now() + (on_terminal_ ? 100ms : 10s);
  shown_ = true;
  std::fprintf(stderr, "%s: %.0f%%%s", task_.c_str(), 100 * fraction_done,
               on_terminal_ ? "\033[K\r" : "\n");
}

}  // namespace lockstep
