#include "harness/replies/batch.hpp"

namespace lockstep::replies {
namespace {

Fork longest_shared_prefix(const Timeline& timeline, const Reply& reply, int32_t sequence) {
  Fork best{.sequence = sequence};
  // The prompt's last row is observed, and so must be this reply's own.
  const auto prompt = std::span(reply.prompt).first(reply.prompt.size() - 1);
  for (int32_t source = 0; source < sequence; ++source) {
    const auto token_of = [&](size_t row) { return timeline[row].token; };
    const auto end = std::ranges::mismatch(prompt, timeline.rows_of(source), {}, {}, token_of).in1;
    if (const auto kept = static_cast<int32_t>(end - prompt.begin()); kept > best.kept)
      best = {0, sequence, source, kept};
  }
  return best;
}

Observation observation_of(const OutputToken& token, size_t row, size_t reply) {
  Observation seen{row, reply, {token.chosen}, {}};
  for (const Logprob& one : token.top) {
    if (one != token.chosen) seen.listed.push_back(one);
    // A server may add the chosen token to the list, however unlikely it is.
    if (one.id != token.chosen.id)
      seen.lowest_of_top = std::min(one.value, seen.lowest_of_top.value_or(one.value));
  }
  return seen;
}

}  // namespace

Batch::Batch(std::vector<Reply> all) : replies(std::move(all)) {
  constexpr int32_t least_shared = 16;  // servers cache whole blocks, and so seldom share less
  int32_t step = 0;
  for (size_t index = 0; index < replies.size(); ++index) {
    const Reply& reply = replies[index];
    const auto sequence = static_cast<int32_t>(index);
    const auto feed = [&](Token token) {
      timeline.append({token, static_cast<int32_t>(timeline.length(sequence)), step, sequence});
    };
    if (Fork fork = longest_shared_prefix(timeline, reply, sequence); fork.kept >= least_shared) {
      fork.step = step;
      timeline.fork({&fork, 1});
    }
    std::ranges::for_each(std::span(reply.prompt).subspan(timeline.length(sequence)), feed);
    for (const OutputToken& token : reply.output) {
      observations.push_back(observation_of(token, timeline.size() - 1, index));
      ++step;
      if (&token != &reply.output.back()) feed(token.chosen.id);
    }
  }
}

Reply shortened(Reply reply, size_t tokens) {
  reply.output.resize(std::min(reply.output.size(), tokens));
  return reply;
}

}  // namespace lockstep::replies
