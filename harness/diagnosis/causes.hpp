#pragma once

#include "harness/faults/faults.hpp"
#include "harness/trace/trace.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// `own` is the model's value of the fault's parameter.
reports::Cause cause_of(const Fault& fault, std::string evidence, const Guess& guess = {},
                        std::optional<double> own = {}, std::vector<std::string> details = {});

// Each of these names the cause of a finding at `tokens` or `positions`, if the integers show it.
void explain_tokens(reports::Finding& finding, const Timeline& expected, const Timeline& actual,
                    std::optional<Token> bos);
void explain_position(reports::Finding& finding);
// `row` is the one whose logits the id should have come from.
void explain_sample(reports::Finding& finding, const Trace& trace, size_t row, size_t vocab);

reports::Cause cause_named(std::string_view fault, std::string evidence);

}  // namespace lockstep
