#pragma once

#include "harness/models/any_model.hpp"
#include "harness/replay/replay.hpp"

namespace lockstep {

// Enters what a reader must know of where the graph and the tensors came from, and gives findings
// the engine's own names.
void note_provenance(reports::Verdict& verdict, const ReplayPlan& plan, const AnyModel& model,
                     std::vector<SiteJudgement>& sites);

// Why a pass would say too little of the engine as it really runs. Empty if nothing does.
std::string gap_in_provenance(const reports::Verdict& verdict, const Trace& trace,
                              const SiteFilter& filter);

}  // namespace lockstep
