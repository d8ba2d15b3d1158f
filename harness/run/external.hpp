#pragma once

#include <chrono>

#include "harness/run/job.hpp"
#include "harness/trace/numerics.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {

// The user's own engine: a shell command that fills a dump folder.
struct ExternalEngine {
  std::string command;
  std::chrono::seconds time_limit{3600};
  std::filesystem::path folder = ".";  // in which it runs

  // `work` is an empty folder that must outlive the trace. All of the job's tokens must be given.
  std::unique_ptr<Trace> run(const Model& model, const Job& job, const Numerics& numerics,
                             const std::filesystem::path& work) const;
};

}  // namespace lockstep
