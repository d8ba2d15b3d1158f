#pragma once

#include "engine/model/model.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// Holds a conversion (B) to its source (A) in settings, vocabulary and weights. Only the source
// must be a model that can run.
reports::ModelComparison diff_models(const Model& source, const ModelFiles& conversion,
                                     size_t threads);

}  // namespace lockstep
