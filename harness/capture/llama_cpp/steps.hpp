#pragma once

#include "harness/capture/llama_cpp/arguments.hpp"

namespace lockstep {

// One forward call, and what happens to the cache before it.
struct Step {
  std::vector<int32_t> tokens;
  std::vector<int32_t> sequences = std::vector<int32_t>(tokens.size());
  std::vector<int32_t> forks = {};    // (sequence, source, length) triples
  std::vector<int32_t> rewinds = {};  // (sequence, length) pairs
};
using Steps = std::vector<Step>;

Steps steps_of(const Arguments& arguments, const llama_vocab* vocab);

size_t count_sequences(const Steps& steps);
// Whether it is one sequence that only grows, so that a cache slot is a position.
bool is_plain(const Steps& steps);

}  // namespace lockstep
