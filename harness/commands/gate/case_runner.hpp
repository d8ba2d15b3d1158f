#pragma once

#include "harness/commands/gate/manifest.hpp"
#include "harness/models/any_model.hpp"
#include "reports/verdict.hpp"

namespace lockstep::gate {

Job job_of(const Case& one, const AnyModel& model);

// `folder` is where a user's command runs. Throws if the case cannot be judged.
reports::Verdict run_case(const Case& one, const AnyModel& model,
                          const std::filesystem::path& folder);

// Rewrites the case's golden if it differs from a fresh one, and says in a phrase what moved.
std::string update_golden(const Case& one, const AnyModel& model);

}  // namespace lockstep::gate
