#pragma once

#include <functional>

#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

struct Recording {
  std::filesystem::path file;
  std::function<bool(Site)> wants;
  bool float64 = false;
};

// Runs the job and writes its trace.
RunResult record_trace(const AnyModel& model, const RunSpec& spec, const Job& job,
                       const Recording& recording);

// Records a job whose tokens are all given, from a backend or an external engine, and opens the
// trace. An external engine records what it likes.
std::unique_ptr<Trace> capture(const AnyModel& model, const RunSpec& spec, const Job& job,
                               const Recording& recording);

}  // namespace lockstep
