#pragma once

#include "harness/trace/trace.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct InputCheck {
  std::optional<reports::Finding> wrong_token;
  RowSet before_difference;  // the rows that follow no wrong token
  std::string gap = {};      // a sequence that is absent, too short or not asked for
};

// Holds the first sequence to the ids that it must start with. Drafts that it rejected do not
// count, and the last id may be one that it only chose.
InputCheck check_input(const Trace& trace, std::span<const Token> input);

// The same for all sequences, in the order of their numbers. A prefix that one takes from another
// counts as its own.
InputCheck check_prompts(const Trace& trace, const std::vector<std::vector<Token>>& prompts);

}  // namespace lockstep
