#pragma once

#include "reference/ops/programs.hpp"

// A program over a sequence does not say which axis of a buffer is the tokens'. These runs find
// out, by keeping beside each value the latest token that it depends on.
namespace lockstep::changes {

struct StateSteps {
  std::vector<size_t> windows;   // dot products over a few neighbouring tokens
  std::vector<size_t> by_token;  // that give each token about as many values as it came with
};

StateSteps steps_that_feed_states(const reference::BoundProgram& bound);

// With 0 for the results of one step that belong to some tokens.
Matrix run_without_tokens(const reference::BoundProgram& bound, const reference::Call& call,
                          size_t step, RowRange tokens);

// With no term in one step's dot products from before step_starts[token].
Matrix run_within_steps(const reference::BoundProgram& bound, const reference::Call& call,
                        size_t step, std::span<const size_t> step_starts);

}  // namespace lockstep::changes
