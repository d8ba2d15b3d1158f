#pragma once

#include <functional>

#include "harness/run/runner.hpp"

namespace lockstep {

struct Recording {
  std::filesystem::path file;
  std::function<bool(Site)> wants;
  bool float64 = false;
};

// Runs the job and writes its trace.
RunResult record_trace(const Model& model, const RunSpec& spec, const Job& job,
                       const Recording& recording);

}  // namespace lockstep
