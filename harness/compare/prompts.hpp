#pragma once

#include "reference/tensor/timeline.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct PromptCheck {
  std::optional<reports::Finding> wrong_token;
  std::string gap;  // a sequence that is absent, too short or not asked for
};

// Holds the sequences, in the order of their numbers, to the ids that each must start with. A
// prefix that one takes from another counts as its own.
PromptCheck check_prompts(const Timeline& timeline, const std::vector<std::vector<Token>>& prompts);

}  // namespace lockstep
