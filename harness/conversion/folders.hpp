#pragma once

#include "reference/formats/adapter.hpp"
#include "reference/formats/checkpoint.hpp"
#include "reference/import/description.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// False if each has tensors that the other lacks, as when one of them stacks its experts.
bool have_one_layout(const reference::Checkpoint& source, const reference::Checkpoint& conversion);

// As they are stored, layer by layer, with the biases last.
std::vector<reference::NamedWeight> stored_weights(const reference::Checkpoint& checkpoint);

// For two folders that differ in their layout.
void compare_parameters(const std::vector<reference::NamedWeight>& source,
                        const std::vector<reference::NamedWeight>& conversion, size_t threads,
                        reports::ModelComparison& comparison);

// Compares the tensors of two Hugging Face folders of any architecture, by their names. The
// adapter, if any, is on the source.
void compare_by_name(const reference::Checkpoint& source, const reference::Checkpoint& conversion,
                     const reference::Adapter* adapter, size_t threads,
                     reports::ModelComparison& comparison);

}  // namespace lockstep
