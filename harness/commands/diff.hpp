#pragma once

#include "harness/commands/options.hpp"
#include "harness/compare/compare.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

struct DiffOptions {
  JudgeOptions judge;            // its precision and Q/K order are ACTUAL's
  std::optional<Limits> limits;  // --exact, or --rtol and --atol
  const AnyModel* model = nullptr;
  bool allow_different_weights = false;
  bool replays = true;
  SpecOptions recorded_model = {};
};

// Judges by the first that is available: the limits given, replay, a golden's, a general drift
// limit.
reports::Verdict diff(const Trace& expected, const Trace& actual, const DiffOptions& options);

}  // namespace lockstep
