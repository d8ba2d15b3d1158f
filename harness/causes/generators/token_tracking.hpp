#pragma once

#include "reference/ops/programs.hpp"

// A program over a sequence does not say which axis of a buffer is the tokens'. These runs find
// out, by keeping beside each value the latest token that it depends on.
namespace lockstep::generators {

inline constexpr size_t widest_window = 8;

struct StateSteps {
  std::vector<size_t> windows;   // dot products over a few neighbouring tokens
  std::vector<size_t> by_token;  // the first few after those that work value by value
};

StateSteps steps_that_feed_states(const reference::BoundProgram& bound);

// With 0 for the results of one step that belong to some tokens.
Matrix run_without_tokens(const reference::BoundProgram& bound, const reference::Call& call,
                          size_t step, RowRange tokens);

// Of one step: for each token, the results that belong to it, in the order in which they come.
using ByToken = std::vector<std::vector<double>>;

reference::BoundProgram steps_up_to(const reference::BoundProgram& bound, size_t step);
ByToken results_of(const reference::BoundProgram& bound, const reference::Call& call, size_t step);
// With these in place of a step's own results, for the tokens that have any.
Matrix run_with_results(const reference::BoundProgram& bound, const reference::Call& call,
                        size_t step, const ByToken& results);

}  // namespace lockstep::generators
