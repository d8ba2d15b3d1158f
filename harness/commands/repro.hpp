#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

// Writes one op's inputs, weights, and expected and actual values into a new folder, as a kernel's
// unit test needs them. The op is that of `site`, or else the first that diverges. Returns its
// finding.
reports::Finding write_repro(const Trace& trace, const AnyModel& model, JudgeOptions options,
                             std::optional<Site> site, const std::filesystem::path& folder);

}  // namespace lockstep
