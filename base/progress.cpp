#include "base/progress.hpp"

#include <unistd.h>

#include <cmath>
#include <csignal>

#include "base/error.hpp"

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

bool is_interrupted() { return interrupted != 0; }

void throw_if_interrupted() {
  if (is_interrupted()) throw Error("interrupted");
}

std::string describe_progress(double fraction_done, std::chrono::duration<double> elapsed) {
  std::string done = fmt::format("{:.0f}%", 100 * fraction_done);
  if (!(fraction_done > 0 && fraction_done < 1)) return done;
  const double seconds = std::ceil(elapsed.count() * (1 - fraction_done) / fraction_done);
  if (seconds < 100) return fmt::format("{}, about {:.0f} s left", done, seconds);
  if (seconds < 100 * 60) return fmt::format("{}, about {:.0f} min left", done, seconds / 60);
  return fmt::format("{}, about {:.1f} h left", done, seconds / 3600);
}

Progress::Progress(std::string task)
    : task_(std::move(task)),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      start_(Clock::now()),
      next_report_(start_ + (on_terminal_ ? 500ms : 5s)) {}

Progress::~Progress() {
  if (shown_ && on_terminal_) std::fputs("\r\033[K", stderr);
}

void Progress::update(double fraction_done) {
  throw_if_interrupted();
  const std::lock_guard lock(updating_);
  if (Clock::now() < next_report_) return;
  next_report_ = Clock::now() + (on_terminal_ ? 100ms : 10s);
  shown_ = true;
  std::fprintf(stderr, "%s: %s%s", task_.c_str(),
               describe_progress(fraction_done, Clock::now() - start_).c_str(),
               on_terminal_ ? "\033[K\r" : "\n");
}

}  // namespace lockstep
