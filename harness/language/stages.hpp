#pragma once

#include "harness/findings/ledger.hpp"
#include "harness/findings/tally.hpp"
#include "harness/trace/filter.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {

// What a pass of a language model answers for: each token at the lookup and in each layer, and the
// logits of each row that a token is chosen from.
struct Stages {
  const Trace& trace;
  const SiteFilter& filter;
  int layers;
  bool is_a_shard;
  bool is_a_sample;

  void open(Ledger& ledger) const;
  void settle(Ledger& ledger, const std::vector<SiteJudgement>& sites) const;
};

}  // namespace lockstep
