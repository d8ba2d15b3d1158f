#pragma once

#include "harness/conversion/gguf_layout.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

struct GgufToCompare {
  const TensorStore& store;
  GgufLayout layout;
  std::optional<size_t> pieces = {};  // a table's rows from here on are padding, and may be dropped
};

// Finds each of a described model's parameters in a GGUF file by its values, and compares them all.
void compare_with_gguf_tensors(const std::vector<reference::NamedWeight>& source,
                               const GgufToCompare& file, size_t threads,
                               reports::ModelComparison& comparison);

}  // namespace lockstep
