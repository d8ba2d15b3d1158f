#pragma once

#include "harness/trace/replies.hpp"

namespace lockstep::replies {

// What a reply shows of one row of the logits.
struct Observation {
  size_t row = 0;               // of the timeline
  size_t reply = 0;             // of the batch
  std::vector<Logprob> listed;  // the chosen token comes first
  // The lowest logprob of a list of the likeliest tokens, which no token outside it can be above.
  std::optional<double> lowest_of_top;
};

// Some replies as the reference is fed them: each prompt in one step, and then the engine's own
// choices one by one. A prefix that an earlier reply has too is fed only once.
struct Batch {
  explicit Batch(std::vector<Reply> all);

  std::vector<Reply> replies;
  Timeline timeline;
  std::vector<Observation> observations;  // in the order of their rows
};

// With no more than that many tokens of its output.
Reply shortened(Reply reply, size_t tokens);

}  // namespace lockstep::replies
