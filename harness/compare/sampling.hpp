#pragma once

#include "harness/trace/trace.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct WrongSample {
  enum class Kind { NotOnTop, Impossible, NotFed };

  reports::Finding finding;
  size_t row = 0;              // whose logits the id should have come from
  Kind kind = Kind::NotOnTop;  // which is for a trace that states no settings
  std::string reason = {};
};

// The first id that the engine says it chose, and that its own logits and settings do not allow, or
// that it did not feed next. Logit columns from `vocab` on are ignored.
std::optional<WrongSample> find_wrong_sample(const Trace& trace, size_t vocab,
                                             std::vector<std::string>& notes);

}  // namespace lockstep
