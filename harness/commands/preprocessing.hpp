#pragma once

#include "harness/run/dump_of_calls.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct SourceFiles {
  std::vector<std::string> images;
  std::vector<std::string> audio;

  bool empty() const { return images.empty() && audio.empty(); }
};

// Holds the dump's pixels and features to what the model's own processor makes of those files, and
// adds that to the verdict on the rest. Without a file, they are taken on trust.
void judge_preprocessing(const DumpOfCalls& calls, const Trace& trace, const SourceFiles& files,
                         bool trusts_remote_code, reports::Verdict& verdict);

}  // namespace lockstep
