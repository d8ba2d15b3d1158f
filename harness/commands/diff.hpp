#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

struct DiffOptions {
  JudgeOptions judge;  // its precision and Q/K order are ACTUAL's
  const AnyModel* model = nullptr;
  bool allow_different_weights = false;
  SpecOptions recorded_model = {};
  bool is_of_calls = false;  // and not of tokens; such traces are never replayed here
};

// Judges by the first that is available: the limits given, replay, a golden's, a general drift
// limit.
reports::Verdict diff(const Trace& expected, const Trace& actual, const DiffOptions& options);

}  // namespace lockstep
