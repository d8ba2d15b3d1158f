#pragma once

#include "harness/findings/ledger.hpp"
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

// The rows that a token is chosen from. Where the trace does not say, they are those that end a
// sequence or come before a step of one row.
RowSet rows_chosen_from(const Trace& trace);

// The first id that the engine says it chose, and that its own logits and settings do not allow, or
// that it did not go on from. Each choice gets its entry in the ledger. Logit columns from `vocab`
// on are ignored.
std::optional<WrongSample> find_wrong_sample(const Trace& trace, size_t vocab, Ledger& ledger);

}  // namespace lockstep
