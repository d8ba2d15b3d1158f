#pragma once

#include "model/weight.hpp"
#include "reference/tensor/matrix.hpp"

namespace lockstep::reference::blocks {

// The exact values of the ggml types that no backend has kernels for.
Matrix decode_by_table(const Weight& weight, RowRange rows);

}  // namespace lockstep::reference::blocks
