#pragma once

#include "harness/judge/options.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

inline constexpr const char* reference_file = "reference.h5";
inline constexpr const char* candidate_file = "candidate.h5";

// Runs the reference, then the candidate on the same tokens, and judges the candidate by replay.
// With `out`, both traces are left in that folder.
reports::Verdict verify(const Model& model, const RunSpec& candidate, const Job& job,
                        const JudgeOptions& options,
                        const std::optional<std::filesystem::path>& out);

}  // namespace lockstep
