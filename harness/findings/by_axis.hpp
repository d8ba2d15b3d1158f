#pragma once

#include "reference/tensor/tensor_type.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// Tells a finding by the axes of its tensor, in place of rows, heads and columns.
void place_by_axes(const reference::TensorType& type, reports::Finding& finding);

}  // namespace lockstep
