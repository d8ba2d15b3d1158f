#pragma once

#include <chrono>

#include "harness/models/any_model.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/run/job.hpp"
#include "harness/run/pair_up.hpp"

namespace lockstep {

// The user's own engine: a shell command that fills a dump folder.
struct ExternalEngine {
  std::string command;
  std::chrono::seconds time_limit{3600};
  std::filesystem::path folder = ".";  // in which it runs
  bool must_keep_steps = false;        // else other steps than the job's draw only a warning
  PairingOptions pairing = {};
  bool takes_batches = false;  // several sequences, and rewinds

  // `work` is an empty folder, in which this returns the dump. The command also gets `variables`.
  std::filesystem::path make_dump(const AnyModel& model, const Job& job, const Numerics& numerics,
                                  const std::filesystem::path& work,
                                  std::vector<std::string> variables) const;
  // `work` is an empty folder that must outlive the trace. All of the job's tokens must be given.
  std::unique_ptr<Trace> run(const AnyModel& model, const Job& job, const Numerics& numerics,
                             const std::filesystem::path& work) const;
};

// Says so if the trace's forward calls are not the job's. It may stop early.
std::optional<std::string> find_other_steps(const Trace& trace, const Job& job);

}  // namespace lockstep
