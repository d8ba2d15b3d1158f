#pragma once

#include "model/model_files.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// Holds a conversion (B) to its source (A) in settings, vocabulary and weights. Only the source
// must be a model that can run. The adapter, if any, is on the source.
reports::ModelComparison diff_models(const std::filesystem::path& source,
                                     const std::filesystem::path& conversion,
                                     const std::optional<std::filesystem::path>& adapter,
                                     const ModelOptions& options, bool trusts_remote_code,
                                     size_t threads);

}  // namespace lockstep
