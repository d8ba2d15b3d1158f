#pragma once

#include "harness/commands/options.hpp"
#include "harness/findings/ledger.hpp"
#include "harness/replay/replay.hpp"

namespace lockstep {

// Keeps the ledger of one trace: each row at each stage of the model, each tensor that replay
// builds on, and each file. The sampler and the graph's provenance enter theirs in the same ledger.
class Obligations {
 public:
  // `model` may be null.
  Obligations(const Trace& trace, const AnyModel* model, const JudgeOptions& options);

  // Before a replay, which takes recorded values as the inputs of later ops.
  void open_tensors(const ReplayPlan& plan, const Portion& portion);
  // Settles the tensors and the stages, and enters what the judged sites could have seen.
  void enter(const std::vector<SiteJudgement>& sites, reports::Verdict& verdict);

  // Puts what was trusted in the verdict. A gap in a pass throws, unless the options excuse it or
  // another shard may yet diverge. A divergence stands whatever is missing.
  void close(reports::Verdict& verdict);

  Ledger ledger;

 private:
  void open_stages();
  void require_same_sites_in_each_step();
  void require_what_was_asked_for(const std::vector<SiteJudgement>& sites);
  void settle_tensors(const std::vector<SiteJudgement>& sites);
  void settle_stages(const std::vector<SiteJudgement>& sites);
  void settle_files(reports::Verdict& verdict);

  const Trace& trace_;
  const AnyModel* model_;
  const JudgeOptions& options_;
  int layers_ = 0;
};

}  // namespace lockstep
