#pragma once

#include "harness/commands/preprocessing.hpp"
#include "harness/judge/options.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

// What the user's engine is asked to run, if that is more than a causal decoder's tokens.
struct CallInputs {
  SourceFiles files;
  std::optional<std::string> prompt;
  std::vector<Token> tokens;
};

// Runs that engine, which must write a dump of calls, and judges the dump.
reports::Verdict verify_calls(const AnyModel& model, const SpecOptions& spec,
                              const RunSpec& candidate, const CallInputs& inputs,
                              const JudgeOptions& options);

}  // namespace lockstep
