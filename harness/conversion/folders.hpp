#pragma once

#include "reference/formats/adapter.hpp"
#include "reference/formats/checkpoint.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// Compares the tensors of two Hugging Face folders of any architecture, by their names. The
// adapter, if any, is on the source.
void compare_by_name(const reference::Checkpoint& source, const reference::Checkpoint& conversion,
                     const reference::Adapter* adapter, size_t threads,
                     reports::ModelComparison& comparison);

}  // namespace lockstep
