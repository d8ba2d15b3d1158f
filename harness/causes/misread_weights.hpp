#pragma once

#include "model/weight.hpp"
#include "reference/tensor/matrix.hpp"

// Some rows of a stored matrix, as a faulty kernel reads them. Hypotheses use these, and so does
// planting.
namespace lockstep {

Matrix read_transposed(const Weight& weight, RowRange rows);

bool has_split_nibbles(WeightType type);
Matrix read_nibbles_as_neighbours(const Weight& weight, RowRange rows);

bool has_zero_point(WeightType type);
Matrix read_without_zero_point(const Weight& weight, RowRange rows);

}  // namespace lockstep
