#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

inline constexpr const char* reference_file = "reference.h5";
inline constexpr const char* candidate_file = "candidate.h5";
inline constexpr const char* planted_fault_unseen =
    "the planted fault is within the rounding noise or outside the chosen sites";

// What came before a job's reset is in no trace, so no cause can be read from it. This runs the job
// again with those rows recorded, and gives the findings any cause that then shows at their sites.
void explain_after_reset(reports::Verdict& verdict, const AnyModel& model, const RunSpec& spec,
                         const Job& job, const JudgeOptions& options);

// Runs the reference, then the candidate on the same tokens, and judges the candidate by replay.
// With `out`, both traces are left in that folder.
reports::Verdict verify(const AnyModel& model, const RunSpec& candidate, const Job& job,
                        const JudgeOptions& options,
                        const std::optional<std::filesystem::path>& out);

}  // namespace lockstep
