#pragma once

#include "harness/judge/options.hpp"
#include "harness/language/stages.hpp"
#include "harness/replay/replay.hpp"

namespace lockstep {

// Without a graph, two traces are compared, and those are of language models.
inline bool is_of_tokens(const reference::Graph& graph) {
  return graph.empty() || reference::reads_tokens(graph);
}

// Keeps the ledger of one trace: each tensor that replay builds on, each file, and a language
// model's stages. The sampler and the graph's provenance enter theirs in the same ledger.
class Coverage {
 public:
  Coverage(const reference::Graph& graph, const Trace& trace, const JudgeOptions& options);

  // Before a replay, which takes recorded values as the inputs of later ops.
  void open_tensors(const ReplayPlan& plan, const Portion& portion);
  // Settles the tensors and the stages, and enters what the judged sites could have seen.
  void enter(const std::vector<SiteJudgement>& sites, reports::Verdict& verdict);

  // Puts what was trusted in the verdict. A gap in a pass throws, unless the options excuse it or
  // another shard may yet diverge. A divergence stands whatever is missing.
  void close(reports::Verdict& verdict);

  Ledger ledger;

 private:
  void require_same_sites_in_each_step();
  void require_what_was_asked_for(const std::vector<SiteJudgement>& sites);
  void settle_tensors(const std::vector<SiteJudgement>& sites);
  void settle_result(const std::vector<SiteJudgement>& sites, reports::Verdict& verdict);
  void settle_files(reports::Verdict& verdict);

  const reference::Graph& graph_;
  const Trace& trace_;
  const JudgeOptions& options_;
  int layers_ = 0;
  std::optional<Stages> stages_;
};

}  // namespace lockstep
