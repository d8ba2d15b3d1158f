#pragma once

#include "base/json_file.hpp"
#include "model/gguf_file.hpp"
#include "reference/formats/checkpoint.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// Whether the file holds an encoder of text, or is an mmproj file, with a tower and its connector.
bool holds_a_tower(const GgufMetadata& metadata);

// Compares such a file's settings and tensors with those of its source, which need not be
// described.
void compare_with_tower(const Json& config, const reference::Checkpoint& source,
                        const GgufMetadata& metadata, const TensorStore& tensors, size_t threads,
                        reports::ModelComparison& comparison);

}  // namespace lockstep
