#include "harness/support/progress.hpp"

#include <unistd.h>

#include <csignal>

#include "engine/model/error.hpp"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

volatile std::sig_atomic_t interrupted = 0;

}  // namespace

void unwind_on_interrupt() {
  struct sigaction action {};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;  // a second signal ends the process at once
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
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
  fmt::print(stderr, "{}: {:.0f}%{}", task_, 100 * fraction_done, on_terminal_ ? "\033[K\r" : "\n");
}

}  // namespace lockstep
