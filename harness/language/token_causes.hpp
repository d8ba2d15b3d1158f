#pragma once

#include "harness/findings/ledger.hpp"
#include "harness/trace/trace.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// Names the cause of a finding at `tokens`, if the ids show it.
void explain_tokens(reports::Finding& finding, const Timeline& expected, const Timeline& actual,
                    std::optional<Token> bos);

// With its cause: the first position that does not follow on from its sequence's last.
std::optional<reports::Finding> wrong_position(const Timeline& timeline);

// With its cause: the first id that was chosen wrongly, or that the engine did not go on from.
std::optional<reports::Finding> wrong_choice(reports::Verdict& verdict, Ledger& ledger,
                                             const Trace& trace, size_t vocab);

}  // namespace lockstep
