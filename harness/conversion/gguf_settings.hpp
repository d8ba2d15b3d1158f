#pragma once

#include "model/gguf_file.hpp"
#include "reference/import/description.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// Holds a GGUF file's settings to those of a described model. One that cannot be is a gap.
void compare_with_gguf_settings(const reference::Description& source, const GgufMetadata& metadata,
                                const TensorStore& tensors, reports::ModelComparison& comparison);

}  // namespace lockstep
