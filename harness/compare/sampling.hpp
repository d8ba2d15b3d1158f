#pragma once

#include "harness/trace/trace.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct WrongSample {
  reports::Finding finding;
  size_t row = 0;  // whose logits the id should have come from
};

// The first id that the engine says it chose greedily, and that its own logits do not put on top.
// Logit columns from `vocab` on are ignored.
std::optional<WrongSample> find_wrong_sample(const Trace& trace, size_t vocab,
                                             std::vector<std::string>& notes);

}  // namespace lockstep
