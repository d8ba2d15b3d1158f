#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace lockstep {

// From now on Ctrl-C, a hang-up or the like makes the next Progress::update throw, so that partial
// files are removed and a --run command is stopped.
void unwind_on_interrupt();
bool is_interrupted();
void throw_if_interrupted();
// After unwinding: if the reader of the output has gone, ends without a word, as filters do.
void end_if_pipe_closed();

// Such as "40%, about 3 min left", if the rest goes at the same pace.
std::string describe_progress(double fraction_done, std::chrono::duration<double> elapsed);

// Reports on standard error, once the work has proved long.
class Progress {
 public:
  explicit Progress(std::string task);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // From any thread.
  void update(double fraction_done);

 private:
  std::mutex updating_;
  std::string task_;
  bool on_terminal_;
  std::chrono::steady_clock::time_point start_;
  std::chrono::steady_clock::time_point next_report_;
  bool shown_ = false;
};

}  // namespace lockstep
